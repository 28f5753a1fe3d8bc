#!lua flags=allow-oom
-- Let no more jobs join a group. Only the first call counts.
if load_group(args.scope) and redis.call('HSETNX', key.group(args.scope), 'closed', now) == 1 then
  if args.webhook then
    redis.call('HSET', key.group(args.scope), 'webhook', args.webhook, 'receiver', args.receiver)
  end
  review_group(args.scope)
end
return group_snapshot(args.scope)
