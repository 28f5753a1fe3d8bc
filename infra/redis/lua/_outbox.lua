-- The webhooks that are owed, by receiver. A subject is what one is about: a job's id, or a group's scope.
-- Groups' receivers have an index of their own, because the first release drops a subject that is no job.
local RECEIVERS = { job = key.receivers(), group = key.group_receivers() }

-- Set when a webhook is next tried. With no time, it is no longer owed.
local function schedule_webhook(kind, subject, receiver, time)
  local owed = key.owed(receiver)
  if time then redis.call('ZADD', owed, time, subject) else redis.call('ZREM', owed, subject) end
  local _, first = at_rank(owed, 0)
  if first then
    redis.call('ZADD', RECEIVERS[kind], first, receiver)
  else
    redis.call('ZREM', RECEIVERS[kind], receiver)
  end
end

local function owe_webhook(kind, subject, receiver)
  schedule_webhook(kind, subject, receiver, now)
  redis.call('PUBLISH', key.webhooks(), kind)
end
