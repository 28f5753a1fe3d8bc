-- Groups. A group's scope is OWNER/NAME, and its jobs are indexed under it as an owner's are.

local function scope_of(job)
  return job.group and job.owner .. '/' .. job.group
end

local function load_group(scope)
  local group = read_hash(key.group(scope))
  return group.name and group or nil
end

local function group_snapshot(scope)
  local group = load_group(scope)
  if not group then return false end
  group.counts = {
    queued = redis.call('ZCARD', key.owned(scope, 'queued')),
    running = redis.call('ZCARD', key.owned(scope, 'started')),
    succeeded = tonumber(group['ended:finished'] or 0),
    failed = tonumber(group['ended:failed'] or 0),
    canceled = tonumber(group['ended:canceled'] or 0),
  }
  return cjson.encode(group)
end

local function join_group(job)
  local scope = scope_of(job)
  if redis.call('HSETNX', key.group(scope), 'name', job.group) == 1 then
    redis.call('HSET', key.group(scope), 'owner', job.owner, 'created', now)
    redis.call('SADD', key.owned_groups(job.owner), job.group)
    count_stored(job.owner, 'group:' .. job.group, 0, RECORD_BYTES)
  end
  redis.call('ZREM', key.retained('groups'), scope)
  redis.call('ZADD', key.owned(scope, 'any'), job.serial, job.id)
  redis.call('ZADD', key.owned(scope, 'open'), job.serial, job.id)
end

local function unlist_as_open(scope, id)
  redis.call('ZREM', key.owned(scope, 'queued'), id)
  redis.call('ZREM', key.owned(scope, 'started'), id)
end

local function list_in_group(job)
  unlist_as_open(scope_of(job), job.id)
  redis.call('ZADD', key.owned(scope_of(job), job.status), job.serial, job.id)
end

-- End a group that is closed and has no open job. Retention starts once nothing more is due from it.
local function review_group(scope)
  local group = load_group(scope)
  if not group or group.finished or redis.call('EXISTS', key.owned(scope, 'open')) == 1 then return end
  if group.closed then redis.call('HSET', key.group(scope), 'finished', now) end
  if group.receiver then
    redis.call('ZREM', key.retained('groups'), scope)
    owe_webhook(scope, group.receiver)
  else
    redis.call('ZADD', key.retained('groups'), latest, scope)
  end
end

local function count_end_in_group(scope, id, status)
  if redis.call('ZREM', key.owned(scope, 'open'), id) == 0 then return end
  redis.call('HINCRBY', key.group(scope), 'ended:' .. status, 1)
  review_group(scope)
end
