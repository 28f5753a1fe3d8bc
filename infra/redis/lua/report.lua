#!lua flags=allow-oom
-- A worker's heartbeat. With no report, it has left.
if not args.report then return forget_worker(args.id, args.model) end

local stale = now + args.lease_seconds
redis.call('HSET', key.worker(args.id), 'report', args.report)
if tonumber(args.switch_seconds) then
  redis.call('HSET', key.worker(args.id), 'switch', args.switch_seconds, 'patience', args.patience_seconds,
    'rivals', cjson.encode(args.rivals), 'resident', args.resident and 1 or 0)
end
redis.call('EXPIRE', key.worker(args.id), math.ceil(args.lease_seconds))
mirror_worker(args)
redis.call('ZADD', key.alive(), stale, args.id .. ' ' .. args.model)
if args.ready then
  redis.call('ZADD', key.ready(args.model), stale, args.id)
  if args.native then redis.call('ZADD', key.ready_native(args.model), stale, args.id) end
else
  mark_unready(args.id, args.model)
end
