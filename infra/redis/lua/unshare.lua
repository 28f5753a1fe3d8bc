#!lua flags=allow-oom
-- Remove a shared value, unless it has changed since it was read.
if redis.call('HGET', key.installation(), args.name) == args.value then
  redis.call('HDEL', key.installation(), args.name)
end
