-- A job as JSON for infra/queue/job.py, with its place in the queue and its estimate.

local SAMPLED_OWNERS = 12 -- With more owners ahead of a job, its place is estimated from a sample this large.
local described = {}

-- What is needed to tell when each job in an owner's line has its turn.
local function describe_line(level, owner, turn)
  local name = key.owner_line(level, owner)
  if described[name] then return described[name] end
  local first, first_score = at_rank(name, 0)
  local _, last_score = at_rank(name, -1)
  local cost, was_claimed = unpack(redis.call('HMGET', key.job(first), 'cost', 'started'))
  local line = { name = name, first_score = first_score, first_weight = weight(cost), density = 1 }
  line.after_first = was_claimed and spent_by(level, owner) or turn
  if last_score > first_score then
    -- Canceled jobs leave gaps in the running total, so scale it to the weight that really waits.
    local rest = number(key.owner_weights(level), owner) - line.first_weight
    line.density = math.max(rest, 1) / (last_score - first_score)
  end
  described[name] = line
  return line
end

-- How many jobs of another owner's line go before `turn`, and their weight. At least the first one does.
local function ahead_in_line(line, turn, wins_ties)
  local reach = line.first_score + math.max(0, turn - line.after_first) / line.density
  local bound = string.format(wins_ties and '%.17g' or '(%.17g', reach)
  local jobs = math.max(1, redis.call('ZCOUNT', line.name, '-inf', bound))
  local _, score = at_rank(line.name, jobs - 1)
  return jobs, line.first_weight + (score - line.first_score) * line.density
end

-- How many jobs of its level go before this one, their cost, and the part of that cost that is its owner's.
local function ahead_in_level(job)
  local level = level_of(job)
  local turns = key.turns(level)
  local rank = redis.call('ZRANK', key.owner_line(level, job.owner), job.id)
  local turn, own_weight = score_of(turns, job.owner), 0
  local own_place = redis.call('ZRANK', turns, job.owner)
  local owners = own_place
  if rank > 0 then
    local line = describe_line(level, job.owner, turn)
    local after_first = (score_of(line.name, job.id) - line.first_score) * line.density
    turn = line.after_first + after_first
    own_weight = math.max(0, line.first_weight + after_first - weight(job.cost))
    owners = redis.call('ZCOUNT', turns, '-inf', turn) - 1
  end

  local samples = math.min(owners, SAMPLED_OWNERS)
  local jobs, their_weight = 0, 0
  for sample = 1, samples do
    local place = math.floor((sample - 0.5) * owners / samples)
    local owner, first_turn = at_rank(turns, place < own_place and place or place + 1)
    if first_turn < turn or owner < job.owner then
      local line = describe_line(level, owner, first_turn)
      local some, some_weight = ahead_in_line(line, turn, owner < job.owner)
      jobs = jobs + some * owners / samples
      their_weight = their_weight + some_weight * owners / samples
    end
  end
  local own_cost = own_weight / WEIGHT_PER_COST
  return rank + math.floor(jobs + 0.5), own_cost + their_weight / WEIGHT_PER_COST, own_cost
end

local function place_and_estimate(job)
  local position, cost, own_cost = ahead_in_level(job)
  for _, priority in ipairs(PRIORITIES) do
    if priority == job.priority then break end
    local jobs, their_cost = waiting(job.model, priority)
    position = position + jobs
    cost = cost + their_cost
  end
  local workers = ready_workers(job.model, job.native_only)
  job.position = position
  job.waiting_for_worker = workers == 0
  if workers == 0 or job.eta_seconds then return end -- it has one if a worker was just woken for it

  local until_end = cost / workers + job.cost
  local running = job.priority == 'high' and 0 or number(key.load(job.model), 'running') / workers
  if running_jobs(job.owner) == 0 then running = math.min(running, until_end) end -- it would cut in
  local within_limit = own_cost / max_running(job.owner) + job.cost
  local switch = switch_seconds((at_rank(ready_set(job.model, job.native_only), -1)), job)
  job.eta_seconds = math.max(until_end + running, within_limit) * pace(job.model) + switch
end

local function snapshot(job)
  if job.status == 'queued' and not job.blocked then
    place_and_estimate(job)
  elseif job.status == 'started' then
    local switch = not job.begun and switch_seconds(job.worker_name, job) or 0
    job.eta_seconds = math.max(0, job.due - now) + switch
    job.waiting_for_model = not job.begun and redis.call('HGET', key.worker(job.worker_name), 'resident') == '0'
  end
  local kept = {}
  for index = 0, job.output_count - 1 do
    kept[#kept + 1] = job['output:' .. index]
    job['output:' .. index] = nil
  end
  job.kept = kept[1] and kept -- cjson would write an empty list as an object
  job.previewed = tonumber(job.previewed_until or 0) > now
  return cjson.encode(job)
end
