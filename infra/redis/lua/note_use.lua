#!lua flags=allow-oom
-- Record that this Redis is in use now, and return the gaps: the spans of time of which it has no record.
-- One that was restored from a backup, or promoted while it lagged, has such a gap since its copy was made.
local seen, server = unpack(redis.call('HMGET', key.installation(), 'used_at', 'used_by'))
local this_server = redis.call('INFO', 'server'):match('run_id:(%x+)') or ''
seen = tonumber(seen) or 0
if server ~= this_server or now - seen > args.silence_seconds then
  redis.call('ZADD', key.gaps(), now, seen)
  -- Jobs come far less often than milliseconds, so this passes every serial number that it has forgotten.
  local serial = math.max(number(key.installation(), 'serial'), math.floor(earliest * 1000))
  redis.call('HSET', key.installation(), 'serial', string.format('%.0f', serial))
end
redis.call('HSET', key.installation(), 'used_at', now, 'used_by', this_server)
return args.list and redis.call('ZRANGE', key.gaps(), 0, -1, 'WITHSCORES') or {}
