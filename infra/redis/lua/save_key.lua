#!lua flags=allow-oom
-- Replace a key's record if it is still `args.earlier`, so that no change undoes another, such as revoking.
-- It is a script also so that the key that has filled Redis can still be revoked.
local stored = redis.call('HGET', key.api_keys(), args.id)
if stored ~= args.record and stored ~= (args.earlier or false) then return 0 end
redis.call('HSET', key.api_keys(), args.id, args.record)
local record = cjson.decode(args.record)
if stored then redis.call('SREM', key.labelled(cjson.decode(stored).label), args.id) end
redis.call('SADD', key.labelled(record.label), args.id)
redis.call('ZADD', key.key_order(), 'NX', record.created, args.id)
if tonumber(record.revoked) or (record.rotations or 0) > 0 then redis.call('SADD', key.unjournaled(), args.id) end
return 1
