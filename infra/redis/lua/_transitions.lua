-- A job's transitions, in RQ's words for its status. Nothing else writes `status`.
--
--   (new) -> queued      enqueue, block     queued  -> failed, canceled             end_job
--   queued -> started    start              started -> finished, failed, canceled   end_job
--   started -> queued    give_back          started -> started on another worker    hand_over

local CLAIM_RECORD_SECONDS = 3600

-- A histogram whose buckets are powers of two, from a quarter of a second up.
local function observe(job, histogram, seconds)
  count(job, histogram .. ':' .. math.ceil(math.log(math.max(seconds, 0.25)) / math.log(2)))
  count(job, histogram .. ':sum', seconds)
end

local function add_load(job, part, cost)
  redis.call('HINCRBYFLOAT', key.load(job.model), part, cost)
end

-- Add a job to the listings of one status, or of `any`. Its own group's are in _groups.lua.
local function list_job(job, status)
  redis.call('ZADD', key.owned(job.owner, status), job.serial, job.id)
  redis.call('ZADD', key.owned('*', status), job.serial, job.id)
  if job.group then redis.call('ZADD', key.owned('*/' .. job.group, status), job.serial, job.id) end
end

local function unlist_job(job, status)
  redis.call('ZREM', key.owned(job.owner, status), job.id)
  redis.call('ZREM', key.owned('*', status), job.id)
  if job.group then redis.call('ZREM', key.owned('*/' .. job.group, status), job.id) end
end

-- Take a job out of everything that its present status put it in.
local function leave(job)
  unlist_job(job, job.status)
  if job.status == 'queued' then
    if redis.call('ZREM', key.line(queue_of(job)), job.id) == 0 then return end -- it is blocked
    unmirror_status(job)
    leave_turns(job)
    add_load(job, job.priority, -job.cost)
    if waiting(job.model, job.priority) == 0 then
      redis.call('HDEL', key.load(job.model), job.priority) -- This also drops the sum's rounding errors.
    end
  elseif job.status == 'started' then
    unmirror_status(job)
    redis.call('ZREM', key.leases(), job.id)
    redis.call('ZREM', key.unbegun(level_of(job)), job.id)
    add_load(job, 'running', -job.left)
    if redis.call('HINCRBY', key.load(job.model), 'held', -1) <= 0 then
      redis.call('HDEL', key.load(job.model), 'running', 'held')
    end
    if job.playing then redis.call('UNLINK', key.audio(job.id, job.token)) end
    save(job, { token = false, begun = false, claimed = false, left = false, due = false, playing = false })
  else
    unmirror_status(job)
  end
end

local function become(job, status, fields)
  if job.status then
    leave(job)
    redis.call('PUBLISH', key.changes(), job.id)
  end
  fields.status = status
  save(job, fields)
  list_job(job, status)
  if job.group then list_in_group(job) end
  mirror_status(job)
end

-- When a job would end if this worker took it. Beside other owners' jobs it gets half of the device.
local function due_on(worker, job)
  local seconds = job.cost * pace(job.model)
  local wait = job.priority == 'high' and 0 or free_at(worker) - now
  if running_jobs(job.owner) == 0 then wait = math.min(wait, seconds) end
  return now + wait + seconds
end

-- Wake the worker that can begin the job soonest. If none has room and the queue was empty, tell them all.
-- Otherwise tell one worker, but only of an owner's first job, which may be short enough to be a guest.
local function wake_worker(job)
  if running_jobs(job.owner) >= max_running(job.owner) then return end
  for _, worker in ipairs(redis.call('ZRANGE', key.willing(job.model), 0, 15)) do
    local ready = (score_of(ready_set(job.model, job.native_only), worker) or 0) >= now
    if ready or not job.native_only then redis.call('ZREM', key.willing(job.model), worker) end
    if ready and redis.call('PUBLISH', key.worker_news(worker), 'queued') > 0 then
      job.eta_seconds = due_on(worker, job) - now + switch_seconds(worker, job)
      return
    end
  end
  if redis.call('ZCARD', key.line(queue_of(job))) == 1 then
    redis.call('PUBLISH', key.model_news(job.model), 'queued')
  elseif redis.call('ZCARD', key.owner_line(level_of(job), job.owner)) == 1 then
    local worker = redis.call('ZRANDMEMBER', key.ready(job.model))
    if worker then redis.call('PUBLISH', key.worker_news(worker), 'queued') end
  end
end

-- Call it when the number of an owner's running jobs has changed. The job that is due may be another model's.
local function offer_free_place(owner)
  local _, jobs = free_places(owner)
  if jobs[1] then wake_worker(jobs[1]) end
end

local function enqueue(job, at_front)
  become(job, 'queued', { worker_name = false })
  redis.call('ZADD', key.line(queue_of(job)), job.serial, job.id)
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
    if not parent or parent.finished then notify_dependents(id) end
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
    begun = claim.begun and 1, crowded = claim.crowded and 1 or false, left = job.cost, due = due,
    claimed = now, started = job.started or now,
  })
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
  settle_claim(job, 'lost')
  redis.call('PUBLISH', key.worker_news(job.worker_name), job.id)
  set_free_at(job.worker_name, free_at(job.worker_name) - job.left * pace(job.model))
  job.attempts = job.attempts - 1
  start(job, claim)
end

-- Retention starts once the owner has been told, so that a webhook's links work.
local function retain(job)
  redis.call('ZADD', key.retained('records'), job.kept_from or job.finished, job.id)
  redis.call('ZADD', key.retained('files'), job.kept_from or job.finished, job.id)
end

-- A job that did not succeed may have cost its owner nothing, so its record counts as stored.
local function count_fruitless(job)
  if job.status ~= 'finished' then count_stored(job.owner, job.id, nil, RECORD_BYTES + #job.order) end
end

local function end_job(job, status, failure)
  if job.token then redis.call('PUBLISH', key.worker_news(job.worker_name), job.id) end
  settle_claim(job, 'billed')
  book(job, nil)
  local kept_from = latest > now and latest
  become(job, status, { finished = now, ended_at = stamp, kept_from = kept_from, error = failure or false })
  redis.call('ZREM', key.deadlines(), job.id)
  redis.call('DEL', key.preview(job.id))
  count(job, status)
  observe(job, 'duration', now - job.created)
  if job.receiver then owe_webhook(job.id, job.receiver) else retain(job) end
  add_ended_job_to_usage(job)
  count_fruitless(job)
  clear_block(job)
  notify_dependents(job.id)
  offer_free_place(job.owner)
  if job.group then count_end_in_group(scope_of(job), job.id, job.status) end
  if number(key.load(job.model), 'held') == 0 then reset_idle_turns(job.model) end
end

local function fail(job, code, message)
  end_job(job, 'failed', cjson.encode({ code = code, message = message }))
end

local function miss_deadline(job)
  local seconds = string.format('%.6g', job.deadline - job.created)
  fail(job, 'deadline_exceeded', 'The job did not end within its deadline_seconds, ' .. seconds .. '.')
end

local function give_back(job, charged)
  settle_claim(job, 'lost')
  save(job, { attempts = job.attempts - (charged and 0 or 1), step = false })
  enqueue(job, true)
end

-- The job's worker died or its upstream failed. Any job that it held may be the cause, so each now runs alone.
-- Hundreds of listeners cannot wait for that, so a job of a crowd is spared once, unless its next attempt is its last.
local function crash(job, failure)
  count(job, 'crashes')
  settle_claim(job, 'lost')
  if job.begun and not job.placed and tonumber(job.attempts) >= tonumber(job.max_attempts) then
    if failure then return end_job(job, 'failed', failure) end
    fail(job, 'worker_crashed', 'Its worker crashed or hung in each of ' .. job.attempts .. ' attempts.')
  else
    local is_spared = job.crowded and not job.spared and job.attempts + 1 < tonumber(job.max_attempts)
    save(job, { [is_spared and 'spared' or 'alone'] = 1 })
    give_back(job, job.begun)
  end
end

local function forget_worker(id, model)
  redis.call('DEL', key.worker(id))
  redis.call('ZREM', key.alive(), id .. ' ' .. model)
  mark_unready(id, model)
  unmirror_worker(id, model)
end
