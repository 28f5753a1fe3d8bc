#!lua flags=allow-oom
-- The store's journal has a key as `args.record` shows it. If it has changed since, it stays on the list.
if redis.call('HGET', key.api_keys(), args.id) == args.record then
  redis.call('SREM', key.unjournaled(), args.id)
end
