#!lua flags=allow-oom
-- Lease due webhooks to a sender. `args.receivers` and `args.owners` count those that it has under way.
local POSTPONE_SECONDS = 2
local MOST_LOOKED_AT = 500
local MOST_PER_OWNER = 8 -- in one call, so that it reaches the receivers of other owners too

local function describe(kind, subject)
  if kind == 'group' then return group_snapshot(subject) end
  local job = load(subject)
  return job and snapshot(job)
end

local function with_subjects(entries)
  local reply = {}
  for _, entry in ipairs(entries) do
    local subject = describe(entry[1], entry[3])
    if subject then reply[#reply + 1] = { entry[1], entry[2], subject } end
  end
  return reply
end

local earlier = redis.call('GET', key.receipt(CALL))
if earlier then return { 1, with_subjects(cjson.decode(earlier)) } end

local taken, taken_by, postponed = {}, {}, 0

-- An owner may use a quarter of the room that is left, so that some is left however many receivers hang.
local function owner_has_room(owner)
  return (args.owners[owner] or 0) < (args.room - #taken) / 4
end

local function take_from(receiver)
  local room = math.min(args.per_receiver - (args.receivers[receiver] or 0), args.limit - #taken)
  for _, subject in ipairs(room > 0 and due_by(key.owed(receiver), now, room) or {}) do
    local kind = kind_of(subject)
    local owner = redis.call('HGET', key[kind](subject), 'owner')
    if taken_by[owner] == MOST_PER_OWNER then return end
    if owner and not owner_has_room(owner) then
      redis.call('ZADD', key.receivers(), now + POSTPONE_SECONDS, receiver) -- out of other owners' way
      postponed = postponed + 1
      return
    end
    schedule_webhook(subject, receiver, owner and now + args.lease_seconds)
    if owner then
      args.owners[owner] = (args.owners[owner] or 0) + 1
      taken_by[owner] = (taken_by[owner] or 0) + 1
      taken[#taken + 1] = { kind, receiver, subject }
    end
  end
end

for _, receiver in ipairs(due_by(key.receivers(), now, MOST_LOOKED_AT)) do take_from(receiver) end
if taken[1] then redis.call('SET', key.receipt(CALL), cjson.encode(taken), 'EX', 30) end
return { (postponed > 0 or #taken >= math.min(args.limit, MOST_PER_OWNER)) and 1 or 0, with_subjects(taken) }
