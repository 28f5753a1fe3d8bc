#!lua flags=allow-oom
-- Some of the jobs that still wait for the ended job `args.id`.
local waiting_jobs = {}
while not waiting_jobs[1] do
  local ids = redis.call('SRANDMEMBER', key.dependents(args.id), args.limit)
  if not ids[1] then
    redis.call('ZREM', key.ended_parents(), args.id)
    break
  end
  for _, id in ipairs(ids) do
    local job = load(id)
    if job and job.blocked and not job.finished then
      waiting_jobs[#waiting_jobs + 1] = snapshot(job)
    else
      redis.call('SREM', key.dependents(args.id), id)
    end
  end
end
return waiting_jobs
