#!lua flags=allow-oom
-- Let a claim that still stands move `args.staged` to a destination. Returns every staged file that is
-- noted for that destination. Once the caller has deleted the earlier ones, no stalled worker can move one.
if not load_held(args) then return false end
local staged = key.staged(args.destination)
redis.call('ZADD', staged, 'NX', now, args.staged)
redis.call('EXPIRE', staged, 7 * 86400) -- by then the sweep has removed what a crash left
return redis.call('ZRANGE', staged, 0, -1)
