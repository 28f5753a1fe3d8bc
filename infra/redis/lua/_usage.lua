-- Usage by owner, UTC day and model. It outlives the jobs.

local function add_usage(job, time, measure, amount)
  local month, date = time:sub(1, 7), time:sub(1, 10)
  local usage = key.usage(job.owner, month)
  redis.call('SADD', key.usage_owners(month), job.owner)
  redis.call('HINCRBYFLOAT', usage, date .. ' ' .. measure .. ' ' .. job.model, amount)
  if measure == 'gpu_seconds' then redis.call('HINCRBYFLOAT', usage, 'gpu_seconds', amount) end
end

-- Record that a claim has had `gpu_seconds` in all. Only the growth counts, so a repeat adds nothing.
-- The claim need not stand: a canceled job's worker still reports the time that it spent.
local function meter(token, gpu_seconds)
  local claim = read_hash(key.claim(token))
  local growth = gpu_seconds - (claim.gpu_seconds or 0)
  if not claim.job or growth <= 0 then return end
  redis.call('HSET', key.claim(token), 'gpu_seconds', gpu_seconds)
  add_usage(claim, stamp, 'gpu_seconds', growth)
  count(claim, 'gpu_seconds', growth)
  if redis.call('EXISTS', key.job(claim.job)) == 1 then
    redis.call('HINCRBYFLOAT', key.job(claim.job), 'gpu_seconds', growth)
  end
end

local function add_ended_job_to_usage(job)
  add_usage(job, job.ended_at, 'jobs', 1)
  if job.status ~= 'finished' then return end
  local pixels = 0
  for index = 0, job.output_count - 1 do
    local output = job['output:' .. index] and cjson.decode(job['output:' .. index])
    if output then pixels = pixels + output.width * output.height end
  end
  add_usage(job, job.ended_at, 'outputs', job.output_count)
  add_usage(job, job.ended_at, 'pixels', pixels)
end
