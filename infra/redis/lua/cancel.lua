#!lua flags=allow-oom
local job = load(args.id)
if not job then return false end
if not job.finished then end_job(job, 'canceled') end
return snapshot(job)
