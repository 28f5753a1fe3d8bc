#!lua flags=allow-oom
-- Move jobs out of RQ's keys, where the mirror takes their place. A process of format 1 fails on reading
-- that, so it neither changes a job nor takes its files for orphans. Returns whether all have moved.
local DROPPED = {
  'format', 'data', 'origin', 'needs', 'lane', 'description', 'created_at', 'enqueued_at', 'started_at',
  'last_heartbeat',
}

local function move_webhook(job)
  local lane = 'inkmill:lane:' .. job.lane
  local due = score_of(lane, job.id)
  if due then schedule_webhook(job.id, job.lane, due) end
  redis.call('ZREM', lane, job.id)
end

local function move(job, rewritten)
  local mirror = key.rq_job(job.id)
  redis.call('RENAME', mirror, key.job(job.id))
  redis.call('HDEL', key.job(job.id), unpack(DROPPED))
  save(job, { order = rewritten.order, receiver = job.lane, native_only = rewritten.native_only and 1 })
  if job.lane then move_webhook(job) end

  redis.call('UNLINK', key.rq_queue(job.origin))
  if job.origin ~= level_of(job) then redis.call('SREM', key.rq_queues(), key.rq_queue(job.origin)) end
  local is_counted = false
  if job.finished then
    -- 41d3c19 gave a finite score to each ended job that it had added to usage.
    local registry = key['rq_' .. job.status](job.origin)
    is_counted = redis.call('ZSCORE', registry, job.id) ~= 'inf'
    redis.call('ZREM', registry, job.id)
    mirror_status(job)
  else
    redis.call('HSET', mirror, 'status', job.status)
  end
  if job.token then
    redis.call('ZREM', key.rq_started(job.origin), job.id .. ':' .. job.token)
    -- Its worker may ask again to record an output, and would delete the file if that were refused.
    for field, output in pairs(job) do
      if field:find('^output:') then redis.call('HSET', mirror, field, output) end
    end
  end
  if not is_counted then redis.call('ZADD', 'inkmill:unindexed', job.serial, job.id) end
end

local all_moved = true
for _, rewritten in ipairs(args.jobs) do
  local job = read_hash(key.rq_job(rewritten.id))
  job.id = rewritten.id
  if job.data == rewritten.data then
    move(job, rewritten)
  elseif job.format then
    all_moved = false
  end
end
return all_moved
