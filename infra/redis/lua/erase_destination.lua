#!lua flags=allow-oom
-- Keep all jobs from a destination while the file of `args.id` is deleted there. With `args.done`, let them back.
-- Returns the copies that are staged for it.
local ERASING_SECONDS = 60
local erasing = key.erasing(args.digest)
if args.done then return redis.call('SREM', erasing, args.id) end
redis.call('SADD', erasing, args.id)
redis.call('EXPIRE', erasing, ERASING_SECONDS)
return redis.call('ZRANGE', key.staged(args.digest), 0, -1)
