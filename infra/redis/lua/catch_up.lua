#!lua flags=allow-oom
-- The first release knows nothing of turns, usage or groups. This script gives turns to the jobs that it
-- enqueued, and closes the jobs that it ended. Returns whether there is more to do.
local BATCH = 200
local budget = BATCH

-- Another program may keep RQ queues in the same database.
local function is_ours(queue)
  for _, priority in ipairs(PRIORITIES) do
    local model = queue:match('^(.*):' .. priority)
    if model and redis.call('EXISTS', key.totals(model)) == 1 then return true end
  end
end

local function close_ended_jobs(queue)
  for _, status in ipairs({ 'finished', 'failed', 'canceled' }) do
    local registry = key[status](queue)
    for _, id in ipairs(redis.call('ZRANGEBYSCORE', registry, '+inf', '+inf', 'LIMIT', 0, budget)) do
      local job = load(id)
      if job and job.status == status then close_late(job) else redis.call('ZREM', registry, id) end
      budget = budget - 1
    end
  end
end

-- Each waiting job is looked at once. One that slips past gets its turn in claim.lua, once it is the oldest.
local function add_waiting_jobs_to_turns(queue)
  local _, last = at_rank(key.line(queue), -1)
  local seen = tonumber(redis.call('HGET', key.caught_up(), queue))
  if not last then return redis.call('HDEL', key.caught_up(), queue) end
  local from = seen and seen <= last and string.format('(%.17g', seen) or '-inf'
  local found = redis.call('ZRANGEBYSCORE', key.line(queue), from, '+inf', 'WITHSCORES', 'LIMIT', 0, budget)
  for i = 1, #found, 2 do
    local job = load(found[i])
    if job and job.status == 'queued' then join_turns(job) end
    budget = budget - 1
  end
  if found[1] then redis.call('HSET', key.caught_up(), queue, found[#found]) end
end

-- A job that was ended and erased between two calls left no trace, so check a few that something waits for.
local function release_what_waits_for_erased_jobs()
  local sample = redis.call('HRANDFIELD', key.awaited(), 20, 'WITHVALUES')
  for i = 1, #sample, 2 do
    local id, scope = sample[i], sample[i + 1]
    if redis.call('EXISTS', key.job(id)) == 0 then
      redis.call('HDEL', key.awaited(), id)
      notify_dependents(id)
      unlist_as_open(scope, id)
      count_end_in_group(scope, id, 'canceled')
    end
  end
end

for _, list in ipairs(redis.call('SMEMBERS', key.queues())) do
  local queue = list:sub(#key.queue('') + 1)
  if is_ours(queue) then
    add_waiting_jobs_to_turns(queue)
    if not args.only_waiting then close_ended_jobs(queue) end
  end
end
release_what_waits_for_erased_jobs()
return budget == 0
