-- A copy of the jobs' statuses and the workers in RQ's layout, so that `rq info` shows them.
-- Nothing else writes these keys, and nothing of inkmill reads them.

local RQ_LIST_REACH = 250 -- entries from either end
local RQ_TIMES = { queued = 'enqueued_at', started = 'started_at' }

-- Finding a job deep in RQ's list would walk the queue. Such an entry stays until it has reached the front,
-- or until the queue is short enough to be listed afresh.
local function leave_rq_list(queue, id)
  local list, line = key.rq_queue(queue), key.line(queue)
  local length = redis.call('ZCARD', line)
  for _, direction in ipairs({ 1, -1 }) do
    if redis.call('LPOS', list, id, 'RANK', direction, 'MAXLEN', RQ_LIST_REACH) then
      redis.call('LREM', list, direction, id)
      break
    end
  end
  local stale = redis.call('LLEN', list) - length
  if stale > 0 and length <= RQ_LIST_REACH then
    redis.call('UNLINK', list)
    if length > 0 then redis.call('RPUSH', list, unpack(redis.call('ZRANGE', line, 0, -1))) end
    return
  end
  for _ = 1, math.min(20, stale) do
    if score_of(line, redis.call('LINDEX', list, 0)) then break end
    redis.call('LPOP', list)
  end
end

local function rq_registry(job)
  local member = job.status == 'started' and job.id .. ':' .. job.token or job.id
  return key['rq_' .. job.status](queue_of(job)), member
end

-- Call it once the job has left its line, and before its status changes.
local function unmirror_status(job)
  if job.status == 'queued' then return leave_rq_list(queue_of(job), job.id) end
  redis.call('ZREM', rq_registry(job))
end

local function mirror_status(job)
  local queue = queue_of(job)
  redis.call('HSET', key.rq_job(job.id), 'status', job.status, 'origin', queue, 'description', job.model,
    'data', '["inkmill.job",null,[],{}]', RQ_TIMES[job.status] or 'ended_at', job.ended_at or stamp)
  if job.status ~= 'queued' then
    -- Never due, because a plain `rq info` fails or drops whatever is due in a registry.
    local registry, member = rq_registry(job)
    redis.call('ZADD', registry, '+inf', member)
  elseif not job.blocked then
    redis.call('SADD', key.rq_queues(), key.rq_queue(queue))
    redis.call(job.started and 'LPUSH' or 'RPUSH', key.rq_queue(queue), job.id)
  end
end

local function unmirror_job(job)
  redis.call('DEL', key.rq_job(job.id))
end

local function mirror_worker(report)
  local worker, queues = key.rq_worker(report.id), {}
  for i, priority in ipairs(PRIORITIES) do
    queues[i] = report.model .. ':' .. priority
    redis.call('SADD', key.rq_queue_workers(queues[i]), worker)
  end
  redis.call('SADD', key.rq_workers(), worker)
  redis.call('HSETNX', worker, 'birth', stamp)
  redis.call('HSET', worker, 'state', report.state, 'hostname', report.host, 'pid', report.pid,
    'queues', table.concat(queues, ','), 'last_heartbeat', stamp)
  redis.call('EXPIRE', worker, math.ceil(report.lease_seconds))
end

local function unmirror_worker(id, model)
  redis.call('DEL', key.rq_worker(id))
  redis.call('SREM', key.rq_workers(), key.rq_worker(id))
  for _, priority in ipairs(PRIORITIES) do
    redis.call('SREM', key.rq_queue_workers(model .. ':' .. priority), key.rq_worker(id))
  end
end
