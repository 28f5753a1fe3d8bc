#!lua flags=allow-oom
-- Take jobs from dead workers, fail those past their deadline, and forget the workers. Returns what it did.
local BATCH, done = 200, {}

-- Bring the future scores of a set `seconds` nearer, but not past now.
local function rewind(set, seconds)
  local future = redis.call('ZRANGEBYSCORE', set, now, '+inf', 'WITHSCORES')
  for i = 1, #future, 2 do redis.call('ZADD', set, math.max(now, future[i + 1] - seconds), future[i]) end
end

-- Redis's clock has gone back, and left times in the future that would strand work.
-- Deadlines stay, since one that was set before the clock went wrong would come too early.
local function follow_clock_back(seconds)
  for _, member in ipairs(redis.call('ZRANGE', key.alive(), 0, -1)) do
    local model = member:match('^%S+ (.*)$')
    rewind(key.ready(model), seconds)
    rewind(key.ready_native(model), seconds)
  end
  for _, receiver in ipairs(redis.call('ZRANGE', key.receivers(), 0, -1)) do rewind(key.owed(receiver), seconds) end
  for _, set in ipairs({ key.leases(), key.alive(), key.ended_parents(), key.receivers() }) do
    rewind(set, seconds)
  end
end

-- Every process calls this several times a lease. After a silence, it was Redis that was away: the workers
-- could not renew, and get one lease to do so.
local silence = now - number(key.installation(), 'reaped_at')
if silence < 0 then follow_clock_back(-silence) end
if silence < 0 or silence > args.lease_seconds / 2 then
  redis.call('HSET', key.installation(), 'reap_from', now + args.lease_seconds)
end
redis.call('HSET', key.installation(), 'reaped_at', now)

local function each_due(set, time, reason, act)
  local jobs = {}
  for _, id in ipairs(due_by(set, time, BATCH)) do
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

each_due(key.deadlines(), earliest, 'deadline', miss_deadline)
if now >= number(key.installation(), 'reap_from') then each_due(key.leases(), now, 'lease', crash) end
for _, member in ipairs(due_by(key.alive(), now, BATCH)) do forget_worker(member:match('^(%S+) (.*)$')) end
return done
