#!lua flags=allow-oom
-- Cancel some of a group's open jobs, of those before serial number `args.before`. Returns the next `before`.
-- The newest go first, so that a job is canceled before its parent's end could fail it.
local found = redis.call('ZREVRANGEBYSCORE', key.owned(args.scope, 'open'),
  '(' .. args.before, '-inf', 'WITHSCORES', 'LIMIT', 0, 100)
for i = 1, #found, 2 do
  local job = load(found[i])
  if job and not job.finished and not job.placed then end_job(job, 'canceled') end
end
return found[#found] or false
