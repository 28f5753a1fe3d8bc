#!lua flags=allow-oom
-- Note that this Redis was here to see the present moment, and return the spans of time that it did not see.
-- One that was restored from a backup, or promoted while it lagged, has such a gap since its copy was made.
local seen, server = unpack(redis.call('HMGET', key.installation(), 'witnessed_at', 'witnessed_by'))
local this_server = redis.call('INFO', 'server'):match('run_id:(%x+)') or ''
seen = tonumber(seen) or 0
if server ~= this_server or now - seen > args.silence_seconds then
  redis.call('ZADD', key.gaps(), now, seen)
end
redis.call('HSET', key.installation(), 'witnessed_at', now, 'witnessed_by', this_server)
return args.list and redis.call('ZRANGE', key.gaps(), 0, -1, 'WITHSCORES') or {}
