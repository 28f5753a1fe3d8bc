#!lua flags=allow-oom
-- Returns where a job's outputs are. They are to be erased, so from now on none of them moves aside.
local job = load(args.id)
if not (job and job.placed) then return {} end
redis.call('SET', key.pinned(job.serial), 1, 'EX', 86400) -- It outlasts the job, as a worker's copy may.
return cjson.decode(job.placed)
