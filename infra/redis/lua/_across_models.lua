-- Each model has its own queue. This is what holds across them: an owner's limit, and a device that they share.

-- An owner's first waiting job for each of `models` that has a worker for it, in the order that they are due.
local function first_jobs(owner, models)
  local jobs, ranks = {}, {}
  for _, model in ipairs(models) do
    for rank, priority in ipairs(PRIORITIES) do
      local id = at_rank(key.owner_line(model .. ':' .. priority, owner), 0)
      local job = id and load(id)
      if job and ready_workers(model, job.native_only) > 0 then
        jobs[#jobs + 1], ranks[job] = job, rank
        break
      end
    end
  end
  table.sort(jobs, function(one, other)
    if ranks[one] ~= ranks[other] then return ranks[one] < ranks[other] end
    return tonumber(one.serial) < tonumber(other.serial)
  end)
  return jobs
end

-- How many more jobs an owner may run, and if that is too few for a job of each model, who gets them.
local function free_places(owner)
  local places = max_running(owner) - running_jobs(owner)
  if places < 1 or places == math.huge then return places, {} end
  local models = redis.call('HKEYS', key.cards())
  if places > #models then return places, {} end
  return places, first_jobs(owner, models)
end

local function is_shared(worker)
  return redis.call('HEXISTS', key.worker(worker), 'switch') == 1
end

-- How long a job would wait for its model on this worker. Its rivals' jobs of a higher priority go first.
-- While the model is away, so do those of the same priority, until the job runs out of patience.
local function switch_seconds(worker, job)
  local soonest, patience, rivals, resident =
    unpack(redis.call('HMGET', key.worker(worker), 'switch', 'patience', 'rivals', 'resident'))
  if not soonest then return 0 end
  local before, passing = 0, 0
  for _, rival in ipairs(cjson.decode(rivals)) do
    for _, priority in ipairs(PRIORITIES) do
      local _, cost = waiting(rival, priority)
      local seconds = cost * pace(rival) / math.max(1, ready_workers(rival))
      if priority == job.priority then
        if resident == '0' then passing = passing + seconds end
        break
      elseif job.claimed and priority ~= 'high' then
        passing = passing + seconds
      else
        before = before + seconds
      end
    end
  end
  local waited = now - (job.claimed or now)
  return soonest + before + math.min(passing, math.max(0, patience - waited))
end
