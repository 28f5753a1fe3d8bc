#!lua flags=allow-oom
-- Count a file that is already in the store, even past its owner's limit.
if is_revoked(args.owner) then return 'revoked' end
count_stored(args.owner, args.name, args.bytes, RECORD_BYTES)
redis.call('ZREM', key.retained('reservations'), args.owner .. '/' .. args.name)
return 'counted'
