#!lua flags=allow-oom
-- Lease a worker the next job of `args.priorities`. `args.empty` says that it holds no other.
-- With `args.guest`, it also has room for a job that is short enough to take turns with those that it holds.

local MOST_PASSED = 64 -- A claim passes over at most this many owners whose first job does not suit it.
local MOST_PASSED_BY_GUEST = 16 -- Fewer, because every busy worker looks for a guest each second.
local WORTH_MOVING_SECONDS = 0.25
local REPORT_SECONDS = 0.5 -- A job that was claimed more recently may have begun without our knowing.

local function as_set(list)
  local set = {}
  for _, member in ipairs(list or {}) do set[member] = true end
  return set
end

local capabilities = as_set(args.capabilities)

local function can_run(job)
  for need in each_need(job.needs) do
    if not capabilities[need] then return false end
  end
  return true
end

local function at_limit(owner)
  local running = running_jobs(owner)
  return running > 0 and running >= max_running(owner)
end

-- A worker has been silent for half its lease, so its jobs will soon need workers that are empty.
local function crash_looms()
  local id, ends = at_rank(key.leases(), 0)
  return id and ends < now + args.lease_seconds / 2 and redis.call('HGET', key.job(id), 'model') == args.model
end

-- A job that another worker holds but has not begun, and that this one would begin sooner.
local function job_to_take_over(level)
  local unbegun = key.unbegun(level)
  local latest = redis.call('ZRANGE', unbegun, 0, 3, 'REV', 'WITHSCORES')
  for i = 1, #latest, 2 do
    local sooner = tonumber(latest[i + 1]) > free_at(args.worker) + WORTH_MOVING_SECONDS
    if not sooner and not args.empty then return end
    local job = load(latest[i])
    if not job or job.status ~= 'started' or job.begun then
      redis.call('ZREM', unbegun, latest[i])
    elseif job.worker_name ~= args.worker and can_run(job) then
      if now - (job.claimed or now) > REPORT_SECONDS then return job end
    end
  end
end

-- The first job in a line that may still run. `drop` removes one that was moved behind our back, by the
-- first release or by one of RQ's tools.
local function first_in(line, level, drop)
  for _ = 1, 100 do
    local id = at_rank(line, 0)
    if not id then return end
    local job = load(id)
    if not job or job.status ~= 'queued' or job.blocked or level_of(job) ~= level then
      drop(id, job)
    elseif job.deadline and tonumber(job.deadline) <= now then
      miss_deadline(job)
    else
      return job
    end
  end
end

-- The oldest job of each queue that this worker can serve. It joins the turns if it has not yet.
local function oldest_jobs(level)
  local jobs = {}
  for _, queue in ipairs(queues_of(level)) do
    local job = first_in(key.line(queue), level, function(id) redis.call('ZREM', key.line(queue), id) end)
    if job then join_turns(job, true) end
    if job and can_run(job) then jobs[#jobs + 1] = job end
  end
  return jobs
end

-- An owner's first job. If that one waits for a worker of another kind, a later one need not.
local function next_of(owner, level, oldest)
  local job = first_in(key.owner_line(level, owner), level, function(id, moved)
    leave_turns(level, owner, id, moved and moved.cost)
  end)
  if job and can_run(job) then return job end
  for _, other in ipairs(oldest) do
    if other.owner == owner then return other end
  end
end

-- The job whose turn it is, and whether it goes out of turn. A guest may pass other owners' jobs, but only
-- while its owner has had no more than its share.
local function next_in_turn(level, guest)
  local oldest = oldest_jobs(level)
  if not oldest[1] then return end
  local hosts = as_set(guest and guest.other_than)
  local passed, place = 0, 0
  while passed < (guest and MOST_PASSED_BY_GUEST or MOST_PASSED) do
    local owner = at_rank(key.turns(level), place)
    if not owner then break end
    place = place + 1
    if not at_limit(owner) then
      local job = not hosts[owner] and next_of(owner, level, oldest)
      if job and not guest then return job, false end
      if job and job.alone then return end
      local is_due = passed == 0 or spent_by(level, owner) <= fair_clock(level)
      if job and is_due and tonumber(job.cost) < guest.cost_below then return job, passed > 0 end
      passed = passed + 1
    end
  end
  for _, job in ipairs(guest and {} or oldest) do
    if not at_limit(job.owner) then return job, true end
  end
end

local function lease(job, take)
  -- An empty worker begins at once, and the job may kill it before it can say so.
  args.begun = args.empty
  take(job, args)
  set_free_at(args.worker, free_at(args.worker) + job.cost * pace(job.model))
  redis.call('ZREM', key.willing(args.model), args.worker)
  return snapshot(job)
end

-- A worker repeats a token until it has had the reply.
local claimed = redis.call('HGET', key.claim(args.token), 'job')
if claimed then
  local job = load_held({ id = claimed, token = args.token })
  if not job then return false end
  redis.call('ZADD', key.leases(), now + args.lease_seconds, job.id)
  return snapshot(job)
end

local has_room = #args.priorities == #PRIORITIES
local wanted = as_set(args.priorities)
local wanted_as_guest = as_set(args.guest and args.guest.priorities)
if args.empty then set_free_at(args.worker, now) end
for _, priority in ipairs(PRIORITIES) do
  if wanted[priority] or wanted_as_guest[priority] then
    if priority ~= 'high' and not args.empty and crash_looms() then return false end
    local level = args.model .. ':' .. priority
    local job, out_of_turn = next_in_turn(level, not wanted[priority] and args.guest or nil)
    local held_elsewhere = has_room and not (job and job.alone) and job_to_take_over(level)
    if held_elsewhere then return lease(held_elsewhere, hand_over) end
    if job and job.alone and not args.empty then return false end
    if job then
      pay_for_turn(job, out_of_turn)
      return lease(job, start)
    end
  end
end
if has_room then
  -- Of the empty ones, the latest to ask goes first: it is the likeliest to be alive.
  redis.call('ZADD', key.willing(args.model), args.empty and -now or free_at(args.worker), args.worker)
end
return false
