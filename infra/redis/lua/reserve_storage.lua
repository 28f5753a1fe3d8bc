#!lua
-- Count a file among its owner's stored bytes, unless that would pass the limit.
if is_revoked(args.owner) then return { 'revoked', '' } end
local refused = storage_refusal(args.owner, args.name, args.bytes)
if refused then return refused end
count_stored(args.owner, args.name, args.bytes, RECORD_BYTES)
redis.call('ZADD', key.retained('reservations'), now, args.owner .. '/' .. args.name)
return { 'reserved', '' }
