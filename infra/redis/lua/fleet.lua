#!lua flags=no-writes
-- Each live worker's report, and each model's load.
local workers, loads = {}, {}
for _, member in ipairs(redis.call('ZRANGEBYSCORE', key.alive(), now, '+inf')) do
  workers[#workers + 1] = redis.call('HGET', key.worker(member:match('^%S+')), 'report') or nil
end
for i, model in ipairs(args.models) do
  local queued, cost = 0, number(key.load(model), 'running')
  for _, priority in ipairs(PRIORITIES) do
    local jobs, their_cost = waiting(model, priority)
    queued = queued + jobs
    cost = cost + their_cost
  end
  loads[i] = cjson.encode({
    queued = queued,
    running = number(key.load(model), 'held'),
    ready_workers = ready_workers(model),
    backlog_seconds = math.max(0, cost) * pace(model),
    arriving_seconds_per_second = arrivals(model, args.window_seconds) * pace(model),
  })
end
return { workers, loads }
