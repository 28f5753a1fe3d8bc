#!lua flags=allow-oom
-- Lease a worker the next job of `args.priorities`. `args.empty` says that it holds no other.
-- With `args.guest`, it also has room for a job that is short enough to share the device with those that it holds.

local MOST_PASSED = 64 -- A claim passes over at most this many owners whose first job does not suit it.
local MOST_PASSED_BY_GUEST = 16 -- Fewer, because every busy worker looks for a guest each second.
local WORTH_MOVING_SECONDS = 0.25
local REPORT_SECONDS = 0.5 -- A job that was claimed more recently may have begun without our knowing.

local function as_set(list)
  local set = {}
  for _, member in ipairs(list or {}) do set[member] = true end
  return set
end

local function can_run(job)
  return args.native or not job.native_only
end

-- An owner's last free places are kept for its first jobs, or the workers of one model could always take them.
local function at_limit(owner)
  local places, jobs = free_places(owner)
  for place, job in ipairs(jobs) do
    if job.model == args.model then return place > places end
  end
  return places < 1
end

-- A worker has been silent for half its lease, so its jobs will soon need workers that are empty.
local function crash_looms()
  local id, ends = at_rank(key.leases(), 0)
  return id and ends < now + args.lease_seconds / 2 and redis.call('HGET', key.job(id), 'model') == args.model
end

-- A job that another worker holds but has not begun, and that this one would begin sooner.
local function job_to_take_over(level)
  local latest = redis.call('ZRANGE', key.unbegun(level), 0, 3, 'REV', 'WITHSCORES')
  for i = 1, #latest, 2 do
    local sooner = tonumber(latest[i + 1]) > free_at(args.worker) + WORTH_MOVING_SECONDS
    if not sooner and not args.empty then return end
    local job = load(latest[i])
    local is_elsewhere = job.worker_name ~= args.worker
    if is_elsewhere and can_run(job) and now - job.claimed > REPORT_SECONDS then return job end
  end
end

-- The first job in a line that may still run.
local function first_in(line)
  for _ = 1, 100 do
    local id = at_rank(line, 0)
    if not id then return end
    local job = load(id)
    if not job.deadline or job.placed or tonumber(job.deadline) > earliest then return job end
    miss_deadline(job)
  end
end

-- An owner's first job. If that one waits for a native worker, a later one need not.
local function next_of(owner, level)
  local job = first_in(key.owner_line(level, owner))
  if not job or can_run(job) then return job end
  local oldest = first_in(key.line(level))
  return oldest and oldest.owner == owner and oldest
end

-- The job whose turn it is, and whether it goes out of turn. A guest may pass other owners' jobs, but only
-- while its owner has had no more than its share.
local function next_in_turn(level, guest)
  if redis.call('EXISTS', key.turns(level)) == 0 then return end
  local hosts = as_set(guest and guest.other_than)
  local passed, place = 0, 0
  while passed < (guest and MOST_PASSED_BY_GUEST or MOST_PASSED) do
    local owner = at_rank(key.turns(level), place)
    if not owner then break end
    place = place + 1
    if not at_limit(owner) then
      local job = not hosts[owner] and next_of(owner, level)
      if job and not guest then return job, false end
      if job and job.alone then return end
      local is_due = passed == 0 or spent_by(level, owner) <= fair_clock(level)
      if job and is_due and tonumber(job.cost) < guest.cost_below then return job, passed > 0 end
      passed = passed + 1
    end
  end
  if guest then return end
  for _, queue in ipairs({ level, native_queue(level) }) do
    local job = first_in(key.line(queue))
    if job and can_run(job) and not at_limit(job.owner) then return job, true end
  end
end

-- The installation's moderation applies to every job, whichever API took it.
local function as_claimed(job)
  job.moderated = (redis.call('HGET', key.installation(), 'moderation') or '') ~= ''
  return snapshot(job)
end

local function lease(job, take)
  -- An empty worker begins at once, and the job may kill it before it can say so.
  -- On a shared device, the job may first have to wait for its model.
  args.begun = args.empty and not is_shared(args.worker)
  take(job, args)
  offer_free_place(job.owner)
  set_free_at(args.worker, free_at(args.worker) + job.cost * pace(job.model))
  redis.call('ZREM', key.willing(args.model), args.worker)
  return as_claimed(job)
end

-- A worker repeats a token until it has had the reply.
local claimed = redis.call('HGET', key.claim(args.token), 'job')
if claimed then
  local job = load_held({ id = claimed, token = args.token })
  if not job then return false end
  redis.call('ZADD', key.leases(), now + args.lease_seconds, job.id)
  return as_claimed(job)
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
