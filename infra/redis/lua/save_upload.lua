#!lua
-- Record an uploaded file. Returns the outcome, and the seconds to wait or the limit that it would pass.
if is_revoked(args.owner) then return { 'revoked', '' } end
if redis.call('HEXISTS', key.uploads(args.owner), args.id) == 0 then
  local full = storage_refusal(args.owner, args.id, args.bytes)
  if full then return full end
  local wait_seconds = spend_rate(key.upload_rate(args.owner))
  if wait_seconds then return { 'rate_limited', wait_seconds } end
end
redis.call('HSET', key.uploads(args.owner), args.id, args.record)
redis.call('ZADD', key.retained('uploads'), latest, args.owner .. '/' .. args.id)
count_stored(args.owner, args.id, args.bytes, RECORD_BYTES)
return { 'saved', '' }
