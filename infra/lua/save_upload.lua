#!lua
if is_revoked(args.owner) then return 0 end
redis.call('HSET', key.uploads(args.owner), args.id, args.record)
redis.call('ZADD', key.retained('uploads'), now, args.owner .. '/' .. args.id)
return 1
