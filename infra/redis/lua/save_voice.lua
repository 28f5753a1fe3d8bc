#!lua
-- Record a voice, unless its name is taken. Returns the outcome, and the voice that has the name, or the
-- seconds to wait, or the limit that it would pass.
if is_revoked(args.owner) then return { 'revoked', '' } end
local earlier = redis.call('HGET', key.voices(args.owner), args.id)
if earlier then return { 'saved', earlier } end
local full = storage_refusal(args.owner, args.id, args.bytes)
if full then return full end
local wait_seconds = spend_rate(key.upload_rate(args.owner))
if wait_seconds then return { 'rate_limited', wait_seconds } end
redis.call('HSET', key.voices(args.owner), args.id, args.record)
count_stored(args.owner, args.id, args.bytes, RECORD_BYTES + #args.record)
return { 'saved', args.record }
