#!lua
-- Record an uploaded file. Returns the outcome, and with `rate_limited` the seconds to wait.
if is_revoked(args.owner) then return { 'revoked', '' } end
if redis.call('HEXISTS', key.uploads(args.owner), args.id) == 0 then
  local wait_seconds = spend_rate(key.upload_rate(args.owner))
  if wait_seconds then return { 'rate_limited', wait_seconds } end
end
redis.call('HSET', key.uploads(args.owner), args.id, args.record)
redis.call('ZADD', key.retained('uploads'), now, args.owner .. '/' .. args.id)
return { 'saved', '' }
