-- The webhooks that are owed, by receiver. A subject is what one is about: a job's id, or a group's scope.

local function kind_of(subject)
  return subject:find('/') and 'group' or 'job'
end

-- Set when a webhook is next tried. With no time, it is no longer owed.
local function schedule_webhook(subject, receiver, time)
  local owed = key.owed(receiver)
  if time then redis.call('ZADD', owed, time, subject) else redis.call('ZREM', owed, subject) end
  local _, first = at_rank(owed, 0)
  if first then
    redis.call('ZADD', key.receivers(), first, receiver)
  else
    redis.call('ZREM', key.receivers(), receiver)
  end
end

local function owe_webhook(subject, receiver)
  schedule_webhook(subject, receiver, now)
  redis.call('PUBLISH', key.webhooks(), 'due')
end
