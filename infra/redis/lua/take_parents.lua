#!lua flags=allow-oom
-- Lease ended jobs that others wait for to an API. Each falls due again, until no job waits for it.
local earlier = redis.call('GET', key.receipt(CALL))
if earlier then return cjson.decode(earlier) end
local ids = due_by(key.ended_parents(), now, args.limit)
for _, id in ipairs(ids) do redis.call('ZADD', key.ended_parents(), now + args.lease_seconds, id) end
if ids[1] then redis.call('SET', key.receipt(CALL), cjson.encode(ids), 'EX', 30) end
return ids
