#!lua flags=allow-oom
local job = load(args.id)
if not job then return false end
if not job.finished and (args.erasing or not job.placed) then end_job(job, 'canceled') end
return snapshot(job)
