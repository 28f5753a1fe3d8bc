#!lua flags=allow-oom
-- Forget a group. With `args.age_seconds`, only if it has been at rest for that long.
local at_rest_since = score_of(key.retained('groups'), args.scope)
if args.age_seconds and (at_rest_since or now) > now - args.age_seconds then return end
local group = load_group(args.scope)
if group then
  redis.call('SREM', key.owned_groups(group.owner), group.name)
  count_stored(group.owner, 'group:' .. group.name, 0, 0)
  if group.receiver then schedule_webhook(args.scope, group.receiver, nil) end
end
for _, index in ipairs({ 'any', 'open', 'queued', 'started', 'finished', 'failed', 'canceled' }) do
  redis.call('UNLINK', key.owned(args.scope, index))
end
redis.call('DEL', key.group(args.scope))
redis.call('ZREM', key.retained('groups'), args.scope)
