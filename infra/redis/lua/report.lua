#!lua flags=allow-oom
-- A worker's heartbeat, which is also its entry among RQ's workers. With no report, it has left.
if not args.report then return forget_worker(args.id, args.model) end

local worker, stale, queues = key.worker(args.id), now + args.lease_seconds, {}
for i, priority in ipairs(PRIORITIES) do
  queues[i] = args.model .. ':' .. priority
  redis.call('SADD', key.queue_workers(queues[i]), worker)
end
redis.call('SADD', key.workers(), worker)
redis.call('HSETNX', worker, 'birth', stamp)
redis.call('HSET', worker, 'report', args.report, 'state', args.state, 'hostname', args.host,
  'pid', args.pid, 'queues', table.concat(queues, ','), 'last_heartbeat', stamp)
redis.call('EXPIRE', worker, math.ceil(args.lease_seconds))
redis.call('ZADD', key.alive(), stale, args.id .. ' ' .. args.model)
if args.ready then
  redis.call('ZADD', key.ready(args.model), stale, args.id)
  for _, capability in ipairs(args.capabilities) do
    redis.call('SADD', key.capabilities(args.model), capability)
    redis.call('ZADD', key.capable(args.model, capability), stale, args.id)
  end
else
  mark_unready(args.id, args.model)
end
