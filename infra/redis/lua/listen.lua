#!lua flags=allow-oom
-- Note that someone wants a job's audio while it is made.
local job = load(args.id)
if job and not job.finished then save(job, { listened = 1 }) end
