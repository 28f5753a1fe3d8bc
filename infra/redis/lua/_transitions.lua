-- A job's transitions, in RQ's words for its status. Nothing else writes `status`.
--
--   (new) -> queued      enqueue, block     queued  -> failed, canceled             settle
--   queued -> started    start              started -> finished, failed, canceled   settle
--   started -> queued    give_back          started -> started on another worker    hand_over

-- An ended job's score in RQ's registry, where it must never fall due. The first release writes +inf, so
-- the score also tells which ended jobs `close` has not seen.
local CLOSED = 1e15
local RQ_LIST_REACH = 250 -- entries from either end
local CLAIM_RECORD_SECONDS = 3600

-- A histogram whose buckets are powers of two, from a quarter of a second up.
local function observe(job, histogram, seconds)
  count(job, histogram .. ':' .. math.ceil(math.log(math.max(seconds, 0.25)) / math.log(2)))
  count(job, histogram .. ':sum', seconds)
end

local function add_load(job, part, cost)
  redis.call('HINCRBYFLOAT', key.load(job.model), part, cost)
end

-- RQ's list is only there to be looked at, and finding a job deep in it would walk the queue. Such an entry
-- stays until it has reached the front, or until the queue is short enough to be listed afresh.
local function leave_rq_list(job)
  local list, line = key.queue(job.origin), key.line(job.origin)
  local length = redis.call('ZCARD', line)
  for _, direction in ipairs({ 1, -1 }) do
    if redis.call('LPOS', list, job.id, 'RANK', direction, 'MAXLEN', RQ_LIST_REACH) then
      redis.call('LREM', list, direction, job.id)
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

-- Take a job out of everything that its present status put it in.
local function leave(job)
  redis.call('ZREM', key.owned(job.owner, job.status), job.id)
  if job.status == 'queued' then
    if redis.call('ZREM', key.line(job.origin), job.id) == 0 then return end -- it is blocked
    leave_rq_list(job)
    leave_turns(level_of(job), job.owner, job.id, job.cost)
    add_load(job, job.priority, -job.cost)
    if waiting(job.model, job.priority) == 0 then
      redis.call('HDEL', key.load(job.model), job.priority) -- This also drops the sum's rounding errors.
    end
  elseif job.status == 'started' then
    redis.call('ZREM', key.started(job.origin), job.id .. ':' .. job.token)
    redis.call('ZREM', key.leases(), job.id)
    redis.call('ZREM', key.unbegun(level_of(job)), job.id)
    add_load(job, 'running', -job.left)
    if redis.call('HINCRBY', key.load(job.model), 'held', -1) <= 0 then
      redis.call('HDEL', key.load(job.model), 'running', 'held')
    end
    if job.playing then redis.call('UNLINK', key.audio(job.id, job.token)) end
    save(job, { token = false, begun = false, claimed = false, left = false, due = false, playing = false })
  else
    redis.call('ZREM', key[job.status](job.origin), job.id)
  end
end

local function become(job, status, fields)
  if job.status then
    leave(job)
    redis.call('PUBLISH', key.changes(), job.id)
  end
  fields.status = status
  save(job, fields)
  redis.call('ZADD', key.owned(job.owner, status), job.serial, job.id)
  if job.group then list_in_group(job) end
end

-- When a job would end if this worker took it. Beside other owners' jobs it gets every other turn.
local function due_on(worker, job)
  local seconds = job.cost * pace(job.model)
  local wait = job.priority == 'high' and 0 or free_at(worker) - now
  if running_jobs(job.owner) == 0 then wait = math.min(wait, seconds) end
  return now + wait + seconds
end

local function is_ready_for(worker, job)
  if (score_of(key.ready(job.model), worker) or 0) < now then return false end
  for need in each_need(job.needs) do
    if not score_of(key.capable(job.model, need), worker) then return false end
  end
  return true
end

-- Wake the worker that can begin the job soonest. If none has room and the queue was empty, tell them all.
-- Otherwise tell one worker, but only of an owner's first job, which may be short enough to be a guest.
local function wake_worker(job)
  if running_jobs(job.owner) >= max_running(job.owner) then return end
  for _, worker in ipairs(redis.call('ZRANGE', key.willing(job.model), 0, 15)) do
    local ready = is_ready_for(worker, job)
    if ready or not job.needs then redis.call('ZREM', key.willing(job.model), worker) end
    if ready and redis.call('PUBLISH', key.worker_news(worker), 'queued') > 0 then
      job.eta_seconds = due_on(worker, job) - now
      return
    end
  end
  if redis.call('ZCARD', key.line(job.origin)) == 1 then
    redis.call('PUBLISH', key.model_news(job.model), 'queued')
  elseif redis.call('ZCARD', key.owner_line(level_of(job), job.owner)) == 1 then
    local worker = redis.call('ZRANDMEMBER', key.ready(job.model))
    if worker then redis.call('PUBLISH', key.worker_news(worker), 'queued') end
  end
end

-- Choose a job's queue. One with needs gets a queue that the first release's workers do not know of.
local function assign_queue(job, needs)
  local level = level_of(job)
  save(job, { needs = needs or false, origin = needs and level .. ':' .. needs or level })
  if needs then redis.call('SADD', key.special_queues(level), job.origin) end
  redis.call('SADD', key.queues(), key.queue(job.origin))
end

local function enqueue(job, at_front)
  become(job, 'queued', { enqueued_at = stamp, worker_name = false })
  local line = key.line(job.origin)
  local neighbour, score = at_rank(line, at_front and 0 or -1)
  if neighbour and at_front then
    score = score - number(key.job(neighbour), 'cost')
  else
    score = (score or 0) + job.cost
  end
  redis.call('ZADD', line, score, job.id)
  redis.call(at_front and 'LPUSH' or 'RPUSH', key.queue(job.origin), job.id)
  join_turns(job, at_front)
  add_load(job, job.priority, job.cost)
  wake_worker(job)
end

-- Enqueue a job that can run for the first time.
local function arrive(job, window_seconds)
  local rate = arrivals(job.model, window_seconds) + job.cost / window_seconds
  redis.call('HSET', key.load(job.model), 'arrivals', rate, 'arrivals_at', now)
  enqueue(job)
end

-- Have an API pass an ended job's outputs, or its failure, on to the jobs that wait for it.
local function notify_dependents(id)
  if redis.call('EXISTS', key.dependents(id)) == 0 then return end
  redis.call('ZADD', key.ended_parents(), now, id)
  redis.call('PUBLISH', key.parent_news(), id)
end

-- A blocked job is `queued`, but stands in no line until it has the outputs of its parents.
local function block(job, parents)
  become(job, 'queued', { blocked = table.concat(parents, ' ') })
  redis.call('HINCRBY', key.load(job.model), 'blocked', 1)
  for _, id in ipairs(parents) do
    redis.call('SADD', key.dependents(id), job.id)
    local parent = load(id)
    if parent and not parent.finished then
      redis.call('HSETNX', key.awaited(), id, '')
    else
      notify_dependents(id)
    end
  end
end

local function clear_block(job)
  if not job.blocked then return end
  for id in job.blocked:gmatch('%S+') do redis.call('SREM', key.dependents(id), job.id) end
  redis.call('HINCRBY', key.load(job.model), 'blocked', -1)
  save(job, { blocked = false })
end

local function start(job, claim)
  if not job.started then observe(job, 'wait', now - job.created) end
  local due = due_on(claim.worker, job)
  become(job, 'started', {
    token = claim.token, worker_name = claim.worker, attempts = (job.attempts or 0) + 1,
    begun = claim.begun and 1, left = job.cost, due = due,
    claimed = now, started = job.started or now, started_at = stamp,
  })
  -- Never due, because a plain `rq info` fails whatever is due in this registry, without a fence.
  redis.call('ZADD', key.started(job.origin), '+inf', job.id .. ':' .. claim.token)
  redis.call('ZADD', key.leases(), now + claim.lease_seconds, job.id)
  redis.call('HSET', key.claim(claim.token), 'job', job.id, 'owner', job.owner, 'model', job.model)
  redis.call('EXPIRE', key.claim(claim.token), CLAIM_RECORD_SECONDS)
  if not claim.begun then
    redis.call('ZADD', key.unbegun(level_of(job)), due - job.cost * pace(job.model), job.id)
  end
  redis.call('HINCRBY', key.load(job.model), 'held', 1)
  add_load(job, 'running', job.cost)
end

-- Move a job that has not begun to another worker, with no attempt charged.
local function hand_over(job, claim)
  redis.call('PUBLISH', key.worker_news(job.worker_name), job.id)
  set_free_at(job.worker_name, free_at(job.worker_name) - job.left * pace(job.model))
  job.attempts = job.attempts - 1
  start(job, claim)
end

-- Retention starts once the owner has been told, so that a webhook's links work.
local function retain(job)
  redis.call('ZADD', key.retained('records'), job.finished, job.id)
  redis.call('ZADD', key.retained('files'), job.finished, job.id)
end

-- Count an ended job's usage, and tell its group and its dependents. The first release does none of this,
-- so it is separate from `settle`. It runs once for each job.
local function close(job)
  redis.call('ZADD', key[job.status](job.origin), CLOSED, job.id)
  add_ended_job_to_usage(job)
  clear_block(job)
  redis.call('HDEL', key.awaited(), job.id)
  notify_dependents(job.id)
  if job.group then count_end_in_group(scope_of(job), job.id, job.status) end
  if number(key.load(job.model), 'held') == 0 then reset_idle_turns(job.model) end
end

-- Close a job that a process of the first release ended.
local function close_late(job)
  leave_turns(level_of(job), job.owner, job.id, job.cost)
  redis.call('ZREM', key.unbegun(level_of(job)), job.id)
  if job.group then list_in_group(job) end
  close(job)
end

local function settle(job, status, failure)
  if job.token then redis.call('PUBLISH', key.worker_news(job.worker_name), job.id) end
  become(job, status, { finished = now, ended_at = stamp, error = failure or false })
  redis.call('ZREM', key.deadlines(), job.id)
  redis.call('DEL', key.preview(job.id))
  count(job, status)
  observe(job, 'duration', now - job.created)
  if job.lane then owe_webhook('job', job.id, job.lane) else retain(job) end
  close(job)
end

local function fail(job, code, message)
  settle(job, 'failed', cjson.encode({ code = code, message = message }))
end

local function miss_deadline(job)
  local seconds = string.format('%.6g', job.deadline - job.created)
  fail(job, 'deadline_exceeded', 'The job did not end within its deadline_seconds, ' .. seconds .. '.')
end

local function give_back(job, charged)
  save(job, { attempts = job.attempts - (charged and 0 or 1), step = false })
  enqueue(job, true)
end

-- The job's worker died or its upstream failed. Any job that it held may be the cause, so each now runs alone.
local function crash(job, failure)
  count(job, 'crashes')
  if job.begun and tonumber(job.attempts) >= tonumber(job.max_attempts) then
    if failure then return settle(job, 'failed', failure) end
    fail(job, 'worker_crashed', 'Its worker crashed or hung in each of ' .. job.attempts .. ' attempts.')
  else
    save(job, { alone = 1 })
    give_back(job, job.begun)
  end
end
