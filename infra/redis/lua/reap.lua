#!lua flags=allow-oom
-- Take jobs from dead workers, fail those past their deadline, and forget the workers. Returns what it did.
local BATCH, done = 200, {}

-- Every process calls this several times a lease. After a silence, it was Redis that was away: the workers
-- could not renew, and get one lease to do so.
if now - number(key.installation(), 'reaped_at') > args.lease_seconds / 2 then
  redis.call('HSET', key.installation(), 'reap_from', now + args.lease_seconds)
end
redis.call('HSET', key.installation(), 'reaped_at', now)

local function each_due(set, reason, act)
  local jobs = {}
  for _, id in ipairs(due_by(set, now, BATCH)) do
    local job = load(id)
    redis.call('ZREM', set, id)
    if job and not job.finished then jobs[#jobs + 1] = job end
  end
  -- Newest first, as each goes to the front of its queue.
  table.sort(jobs, function(a, b) return tonumber(a.serial) > tonumber(b.serial) end)
  for _, job in ipairs(jobs) do
    act(job)
    done[#done + 1] = { job.id, reason }
  end
end

each_due(key.deadlines(), 'deadline', miss_deadline)
if now >= number(key.installation(), 'reap_from') then each_due(key.leases(), 'lease', crash) end
for _, member in ipairs(due_by(key.alive(), now, BATCH)) do forget_worker(member:match('^(%S+) (.*)$')) end
return done
