#!lua flags=allow-oom
-- Let a claim that still stands move `args.staged` to a destination. Returns the staged files of all who
-- were let before it: once it has deleted those, no worker that has stalled can overwrite its file.
if not load_held(args) then return false end
local staged = key.staged(args.destination)
redis.call('ZADD', staged, 'NX', now, args.staged)
redis.call('EXPIRE', staged, 7 * 86400) -- by then the sweep has removed what a crash left
return redis.call('ZRANGE', staged, 0, -1)
