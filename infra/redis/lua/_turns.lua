-- Fair turns: within a level, owners share the workers equally by cost.
--
-- Each owner's waiting jobs stand in a line of its own. An owner's `spent` is the cost that it has been
-- served, and its turn is what it will have spent after its first job. The earliest turn goes next. The
-- level's clock is where the latest job began. An owner that was idle starts from there.

-- A weight is a cost as a whole number, so that sums are exact and equal turns compare as equal. Even the
-- cheapest job weighs 100, which leaves room to charge it less than its cost foretold.
local WEIGHT_PER_COST = 1e8
local TOLERATED_SECONDS = 0.5

local function weight(cost)
  return math.max(1, math.floor(cost * WEIGHT_PER_COST + 0.5))
end

local function fair_clock(level)
  return number(key.fair_clocks(), level)
end

local function spent_by(level, owner)
  return math.max(fair_clock(level), score_of(key.spent(level), owner) or 0)
end

-- An owner's balance is the weight that it has used beyond what it was charged. This moves part of it onto
-- the owner's next job. A small balance is noise, and is left alone so that places in the queue hold.
local function draw_correction(level, owner, model, job_weight)
  local balance = number(key.balances(level), owner)
  if balance == 0 or math.abs(balance) < weight(TOLERATED_SECONDS / pace(model)) then return 0 end
  local part = math.max(1 - job_weight, math.min(balance, 4 * job_weight))
  redis.call('HINCRBYFLOAT', key.balances(level), owner, -part)
  return part
end

-- Call it when the owner's first job changes. A job that was given back has been paid for, and goes first.
local function schedule_turn(level, owner)
  local first = at_rank(key.owner_line(level, owner), 0)
  if not first then
    redis.call('ZREM', key.turns(level), owner)
    redis.call('HDEL', key.owner_weights(level), owner)
    return
  end
  local cost, model, was_claimed = unpack(redis.call('HMGET', key.job(first), 'cost', 'model', 'started'))
  local turn = fair_clock(level)
  if not was_claimed then
    turn = spent_by(level, owner) + weight(cost) + draw_correction(level, owner, model, weight(cost))
  end
  redis.call('ZADD', key.turns(level), turn, owner)
end

-- Add a job to its owner's line.
local function join_turns(job, at_front)
  local level = level_of(job)
  local line = key.owner_line(level, job.owner)
  local neighbour, score = at_rank(line, at_front and 0 or -1)
  if neighbour and at_front then
    score = score - weight(redis.call('HGET', key.job(neighbour), 'cost'))
  else
    score = (score or 0) + weight(job.cost)
  end
  redis.call('ZADD', line, score, job.id)
  redis.call('HINCRBYFLOAT', key.owner_weights(level), job.owner, weight(job.cost))
  if at_front or not neighbour then schedule_turn(level, job.owner) end
end

local function leave_turns(job)
  local level = level_of(job)
  local line = key.owner_line(level, job.owner)
  local rank = redis.call('ZRANK', line, job.id)
  redis.call('ZREM', line, job.id)
  redis.call('HINCRBYFLOAT', key.owner_weights(level), job.owner, -weight(job.cost))
  if rank == 0 then schedule_turn(level, job.owner) end
end

-- A cost is only a forecast: a cached prompt, for one, makes a job cheaper. So the difference between what
-- a job really took and the weight that its owner was charged goes to that owner's balance.
-- Seconds become cost at the pace of about the last thousand jobs. The pace that estimates use remembers too
-- few: after a run of one owner's short jobs, it would measure them against themselves.
local function add_to_balance(job, gpu_seconds, cost)
  local load = key.load(job.model)
  local all_seconds = number(load, 'long_run_seconds') * 0.999 + gpu_seconds
  local all_cost = number(load, 'long_run_cost') * 0.999 + cost
  redis.call('HSET', load, 'long_run_seconds', all_seconds, 'long_run_cost', all_cost)
  local excess = gpu_seconds * all_cost / all_seconds * WEIGHT_PER_COST - weight(cost)
  redis.call('HINCRBYFLOAT', key.balances(level_of(job)), job.owner, math.floor(excess))
end

-- Charge an owner for a job that is about to be claimed. One that goes out of turn leaves the clock alone.
local function pay_for_turn(job, out_of_turn)
  if job.started then return end
  local level = level_of(job)
  local from = spent_by(level, job.owner)
  if at_rank(key.owner_line(level, job.owner), 0) == job.id then
    from = score_of(key.turns(level), job.owner) - weight(job.cost)
  end
  redis.call('ZADD', key.spent(level), from + weight(job.cost), job.owner)
  if not out_of_turn and from > fair_clock(level) then
    redis.call('HSET', key.fair_clocks(), level, from)
    redis.call('ZREMRANGEBYSCORE', key.spent(level), '-inf', from)
  end
end

-- Once a model has nothing to do, nobody owes anybody a turn.
local function reset_idle_turns(model)
  for _, priority in ipairs(PRIORITIES) do
    local level = model .. ':' .. priority
    if redis.call('EXISTS', key.turns(level)) == 0 then
      redis.call('DEL', key.spent(level), key.balances(level))
      redis.call('HDEL', key.fair_clocks(), level)
    end
  end
end
