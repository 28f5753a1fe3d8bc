-- Take one token from a bucket that fills at `args.per_minute`, or return the seconds until there is one.
-- A clock that has gone back fills it too.
local function spend_rate(bucket)
  if not args.per_minute or redis.call('EXISTS', key.receipt(CALL)) == 1 then return end
  local per_second = args.per_minute / 60
  local tokens, at = unpack(redis.call('HMGET', bucket, 'tokens', 'at'))
  tokens = math.min(args.per_minute, tokens and tokens + math.abs(now - at) * per_second or args.per_minute)
  if tokens < 1 then return tostring((1 - tokens) / per_second) end
  redis.call('HSET', bucket, 'tokens', tokens - 1, 'at', now)
  redis.call('EXPIRE', bucket, 60)
end

-- Whether a new job may enter. Returns nothing if so, else the outcome, and the job or the seconds to wait.
local function refusal()
  local earlier = load(args.id)
  if earlier then
    if earlier.fingerprint ~= args.fingerprint then return { 'conflict', '' } end
    return { 'repeated', snapshot(earlier) }
  end

  if is_revoked(args.owner) then return { 'revoked', '' } end
  if args.group and redis.call('HEXISTS', key.group(scope_of(args)), 'closed') == 1 then
    return { 'group_closed', '' }
  end

  local full = storage_refusal(args.owner, args.id, args.input_bytes or 0)
  if full then return full end

  local depth, cost = 0, 0
  for _, priority in ipairs(PRIORITIES) do
    local jobs, their_cost = waiting(args.model, priority)
    depth = depth + jobs
    cost = cost + their_cost
  end
  local function until_one_leaves()
    return tostring(cost / math.max(depth, 1) * pace(args.model) / math.max(ready_workers(args.model), 1))
  end
  if args.monthly_gpu_seconds then
    local left = args.monthly_gpu_seconds - number(key.usage(args.owner, stamp:sub(1, 7)), 'gpu_seconds')
    if left <= 0 then return { 'month_spent', '' } end
    if left <= booked_seconds(args.owner) then return { 'month_booked', until_one_leaves() } end
  end
  if depth + number(key.load(args.model), 'blocked') >= args.max_queued then
    return { 'queue_full', until_one_leaves() }
  end
  if args.max_waiting and redis.call('ZCARD', key.owned(args.owner, 'queued')) >= args.max_waiting then
    return { 'quota_exceeded', until_one_leaves() }
  end

  local wait_seconds = spend_rate(key.rate(args.owner))
  if wait_seconds then return { 'rate_limited', wait_seconds } end
end
