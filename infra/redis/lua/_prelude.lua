-- Every script starts with the table `key` from keyspace.py, then the files here whose names start with _.

local args = cjson.decode(ARGV[1])
local stamp = ARGV[2] -- the time in UTC, as ISO 8601 writes it
local CALL = ARGV[3] -- the same when a call is resent because its reply was lost
local clock = redis.call('TIME')
local now = clock[1] + math.floor(clock[2] / 100) / 1e4 -- 14 digits, which is all that cjson writes
-- What cannot be undone waits until the caller's clocks agree with Redis's, to within a second.
local earliest, latest = math.min(now, ARGV[4] + 1), math.max(now, ARGV[5] - 1)
local PRIORITIES = { 'high', 'normal', 'low' }

-- The data may have been migrated, or restored from a backup, since this process started.
local stored_format = redis.call('HGET', key.format(), 'format')
if stored_format and stored_format ~= (args.format or FORMAT) then
  return redis.error_reply('FORMAT ' .. stored_format)
end

local function number(hash, field)
  return tonumber(redis.call('HGET', hash, field)) or 0
end

local function read_hash(name)
  local flat, hash = redis.call('HGETALL', name), {}
  for i = 1, #flat, 2 do hash[flat[i]] = flat[i + 1] end
  return hash
end

-- The member at one rank of a sorted set, and its score.
local function at_rank(set, rank)
  local found = redis.call('ZRANGE', set, rank, rank, 'WITHSCORES')
  return found[1], tonumber(found[2])
end

local function due_by(set, time, limit)
  return redis.call('ZRANGEBYSCORE', set, '-inf', time, 'LIMIT', 0, limit)
end

local function score_of(set, member)
  return tonumber(redis.call('ZSCORE', set, member))
end

local function load(id)
  local job = read_hash(key.job(id))
  job.id = id
  return job.status and job or nil
end

-- Write fields to a job and to its table. `false` removes one.
local function save(job, fields)
  local set, unset = {}, {}
  for field, value in pairs(fields) do
    if value then
      set[#set + 1], set[#set + 2] = field, value
    elseif job[field] then
      unset[#unset + 1] = field
    end
    job[field] = value or nil
  end
  if set[1] then redis.call('HSET', key.job(job.id), unpack(set)) end
  if unset[1] then redis.call('HDEL', key.job(job.id), unpack(unset)) end
end

-- The job, if the caller's claim on it still stands. This is the fence.
local function load_held(claim)
  local job = load(claim.id)
  return job and job.token == claim.token and job or nil
end

local paces = {}

-- Seconds on this model's workers for one unit of cost: as recent jobs took, else as a warm-up did, else 1.
-- A script reads it once.
local function pace(model)
  if not paces[model] then
    local seconds, cost, warm = unpack(redis.call('HMGET', key.load(model), 'seconds', 'cost', 'warm_pace'))
    paces[model] = seconds and seconds / cost or tonumber(warm) or 1
  end
  return paces[model]
end

-- Cost arriving per second, as an average that forgets over `window` seconds.
local function arrivals(model, window)
  local rate, at = unpack(redis.call('HMGET', key.load(model), 'arrivals', 'arrivals_at'))
  return rate and rate * math.exp(math.min(0, at - now) / window) or 0
end

local function ready_set(model, native_only)
  return native_only and key.ready_native(model) or key.ready(model)
end

local function ready_workers(model, native_only)
  return redis.call('ZCOUNT', ready_set(model, native_only), now, '+inf')
end

-- A level is one priority of one model. It has two queues: one for any worker, and one for native workers.
local function level_of(job)
  return job.model .. ':' .. job.priority
end

local function native_queue(level)
  return level .. ':native'
end

local function queue_of(job)
  return job.native_only and native_queue(level_of(job)) or level_of(job)
end

-- How many jobs of one priority could run now, and their cost.
local function waiting(model, priority)
  local level = model .. ':' .. priority
  local jobs = redis.call('ZCARD', key.line(level)) + redis.call('ZCARD', key.line(native_queue(level)))
  return jobs, math.max(0, number(key.load(model), priority))
end

local function count(job, counter, amount)
  redis.call('HINCRBYFLOAT', key.totals(job.model), counter, amount or 1)
end

local api_keys = {}

local function api_key_of(owner)
  if not api_keys[owner] then
    local record = redis.call('HGET', key.api_keys(), owner)
    api_keys[owner] = record and cjson.decode(record) or { quota = {} }
  end
  return api_keys[owner]
end

-- A request may still be under way when its key is revoked and erased, and must then leave nothing behind.
local function is_revoked(owner)
  return tonumber(api_key_of(owner).revoked) ~= nil
end

-- The limit is read from the key's record each time, so that a change applies to jobs that already wait.
local function max_running(owner)
  return tonumber(api_key_of(owner).quota.max_running) or math.huge
end

local function running_jobs(owner)
  return redis.call('ZCARD', key.owned(owner, 'started'))
end

-- When a worker will have done all that it holds. It is kept in the worker's entry, and lapses with it.
local function free_at(worker)
  return math.max(now, number(key.worker(worker), 'free_at'))
end

local function set_free_at(worker, time)
  local entry = key.worker(worker)
  if redis.call('EXISTS', entry) == 1 then redis.call('HSET', entry, 'free_at', time) end
end

local function mark_unready(id, model)
  redis.call('ZREM', key.ready(model), id)
  redis.call('ZREM', key.willing(model), id)
  redis.call('ZREM', key.ready_native(model), id)
end
