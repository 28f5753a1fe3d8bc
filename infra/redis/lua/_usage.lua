-- Usage by owner, UTC day and model. It outlives the jobs.

local listed = {} -- the hashes of usage whose owners this script has listed

local function add_usage(job, time, measure, amount)
  local month, date = time:sub(1, 7), time:sub(1, 10)
  local usage = key.usage(job.owner, month)
  listed[usage] = listed[usage] or redis.call('SADD', key.usage_owners(month), job.owner)
  redis.call('HINCRBYFLOAT', usage, date .. ' ' .. measure .. ' ' .. job.model, amount)
  if measure == 'gpu_seconds' then redis.call('HINCRBYFLOAT', usage, 'gpu_seconds', amount) end
end

-- Bill a claim's owner for `gpu_seconds` in all. Only the growth counts, so a repeat adds nothing.
local function bill(token, claim, gpu_seconds)
  local growth = gpu_seconds - (claim.billed or 0)
  if not claim.job or growth <= 0 then return end
  redis.call('HSET', key.claim(token), 'billed', gpu_seconds)
  add_usage(claim, stamp, 'gpu_seconds', growth)
  if redis.call('EXISTS', key.job(claim.job)) == 1 then
    redis.call('HINCRBYFLOAT', key.job(claim.job), 'gpu_seconds', growth)
  end
end

local claims = {}

local function load_claim(token)
  claims[token] = claims[token] or read_hash(key.claim(token))
  return claims[token]
end

-- Record that a claim has had `gpu_seconds` in all. Nobody pays for them until its fate is known.
-- The claim need not stand: a canceled job's worker still reports the time that it spent.
local function meter(token, gpu_seconds)
  local claim = load_claim(token)
  local growth = gpu_seconds - (claim.gpu_seconds or 0)
  if not claim.job or growth <= 0 then return end
  claim.gpu_seconds = gpu_seconds
  redis.call('HSET', key.claim(token), 'gpu_seconds', gpu_seconds)
  count(claim, 'gpu_seconds', growth)
  if claim.fate == 'billed' then bill(token, claim, gpu_seconds) end
  if claim.fate == 'lost' then count(claim, 'lost_gpu_seconds', growth) end
end

-- Decide who pays for the rest of a job's claim: its owner if it is `billed`, and the operator if `lost`.
local function settle_claim(job, fate)
  local claim = job.token and load_claim(job.token)
  if not claim or not claim.job or claim.fate then return end
  claim.fate = fate
  redis.call('HSET', key.claim(job.token), 'fate', fate)
  local gpu_seconds = tonumber(claim.gpu_seconds or 0)
  if fate == 'billed' then return bill(job.token, claim, gpu_seconds) end
  count(claim, 'lost_gpu_seconds', math.max(0, gpu_seconds - (claim.billed or 0)))
end

-- Count an open job's cost towards its owner's monthly cap. With no cost, it stops counting.
local function book(job, cost)
  local growth = (cost and weight(cost) or 0) - (job.booked or 0)
  if growth == 0 then return end
  if tonumber(redis.call('HINCRBYFLOAT', key.booked(job.owner), job.model, growth)) <= 0 then
    redis.call('HDEL', key.booked(job.owner), job.model)
  end
  if cost then save(job, { booked = weight(cost) }) end
end

-- The GPU-seconds that an owner's open jobs should take, on all models.
local function booked_seconds(owner)
  local seconds = 0
  for model, booked in pairs(read_hash(key.booked(owner))) do
    seconds = seconds + booked / WEIGHT_PER_COST * pace(model)
  end
  return seconds
end

-- In UTF-8, each character has one byte that does not continue another.
local function spoken_characters(job)
  local prompt = cjson.decode(redis.call('HGET', key.job(job.id), 'order')).input.prompt
  if type(prompt) ~= 'string' then return 0 end
  return #prompt:gsub('[\128-\191]', '')
end

local function add_ended_job_to_usage(job)
  add_usage(job, job.ended_at, 'jobs', 1)
  if job.status ~= 'finished' then return end
  local pixels, seconds = 0, nil
  for index = 0, job.output_count - 1 do
    local output = job['output:' .. index] and cjson.decode(job['output:' .. index])
    if output then pixels = pixels + output.width * output.height end
    local duration = output and output.details and tonumber(output.details.duration_seconds)
    if duration then seconds = (seconds or 0) + duration end
  end
  add_usage(job, job.ended_at, 'outputs', job.output_count)
  add_usage(job, job.ended_at, 'pixels', pixels)
  if not seconds then return end
  add_usage(job, job.ended_at, 'audio_seconds', seconds)
  add_usage(job, job.ended_at, 'characters', spoken_characters(job))
end
