#!lua flags=allow-oom
-- Record one attempt at a webhook. With no `args.retry_seconds`, it was the last.
local kind = kind_of(args.subject)
local record = key[kind](args.subject)
local is_owed = score_of(key.owed(args.receiver), args.subject)
if not is_owed or redis.call('HGET', record, 'delivery') == args.delivery then return end
redis.call('HSET', record, 'delivery', args.delivery)
schedule_webhook(args.subject, args.receiver, args.retry_seconds and now + args.retry_seconds)

if kind == 'job' then
  local job = load(args.subject)
  count(job, 'webhooks:' .. args.status)
  if not args.retry_seconds then retain(job) end
elseif not args.retry_seconds then
  redis.call('ZADD', key.retained('groups'), latest, args.subject)
end
