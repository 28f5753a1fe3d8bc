#!lua flags=allow-oom
-- Decide which of a job's staged `args.files` go to their destinations. From here on, it cannot be canceled.
-- For each file, returns false or the staged files that the caller must delete before it moves its own.
-- `args.held` is the first file's holder as the caller saw it. `args.aside` is that holder's file under a new name,
-- and its answer comes first.
local job = load_held(args)
if not job then return 'lost' end

-- The first output has the name that was asked for, which goes before any that was derived.
local function beats(one, other)
  if (one.index == 0) ~= (other.index == 0) then return one.index == 0 end
  return tonumber(one.serial) >= tonumber(other.serial)
end

local holders, held = key.holders(job.owner), {}
local placed_before = cjson.decode(job.placed or '[]')
for i, file in ipairs(args.files) do
  if placed_before[i] and placed_before[i] ~= file.key then return 'again' end -- it has just moved aside
  if redis.call('EXISTS', key.erasing(file.digest)) == 1 then return 'again' end
  held[i] = cjson.decode(redis.call('HGET', holders, file.key) or 'false')
  local noted = file.noted ~= '' and cjson.decode(file.noted)
  if noted and not (held[i] and beats(held[i], noted)) then held[i] = noted end
  if held[i] and held[i].index == 0 and i > 1 and not job.placed then return 'again' end
end

local aside = args.aside
if aside and redis.call('EXISTS', key.pinned(aside.holder.serial)) == 1 then aside = false end
if held[1] and held[1].index > 0 and redis.call('HGET', holders, args.files[1].key) ~= (args.held or false) then
  return 'again'
end
local rival = aside and cjson.decode(redis.call('HGET', holders, aside.key) or 'false')
if rival and rival.serial ~= aside.holder.serial then return 'again' end

-- Returns the copies that were staged for this destination before.
local function stage(file)
  local staged = key.staged(file.digest)
  redis.call('ZREM', staged, file.staged)
  local before = redis.call('ZRANGE', staged, 0, -1)
  redis.call('ZADD', staged, now, file.staged)
  redis.call('EXPIRE', staged, 7 * 86400) -- by then the sweep has removed what a crash left
  return before
end

-- The new name is taken even if the file's job is gone. Then it is this job that frees it in the end.
local function move_aside(holder)
  local held_there = { job = holder.job, serial = holder.serial, index = holder.index, mover = job.id }
  redis.call('HSET', holders, aside.key, cjson.encode(held_there))
  local owner = load(holder.job)
  if not owner or owner.serial ~= holder.serial or not owner.placed then return save(job, { aside = aside.key }) end
  local placed = cjson.decode(owner.placed)
  placed[holder.index + 1] = aside.key
  save(owner, { placed = cjson.encode(placed) })
end

local function displace(holder)
  if aside and holder.serial == aside.holder.serial and holder.index == aside.holder.index then return end
  local loser = load(holder.job)
  if not loser or loser.serial ~= holder.serial then return end
  local displaced = cjson.decode(loser.displaced or '[]')
  displaced[#displaced + 1] = holder.index
  save(loser, { displaced = cjson.encode(displaced) })
end

local placed, earlier = {}, {}
for i, file in ipairs(args.files) do
  local holder = file.holder
  placed[i], earlier[i] = file.key, false
  if held[i] and not beats(holder, held[i]) then
    displace(holder)
  else
    if held[i] and held[i].serial ~= job.serial then displace(held[i]) end
    redis.call('HSET', holders, file.key, cjson.encode(holder))
    earlier[i] = stage(file)
  end
end
if aside then move_aside(aside.holder) end
if args.aside then table.insert(earlier, 1, aside and stage(aside)) end
save(job, { placed = cjson.encode(placed) })
redis.call('ZREM', key.deadlines(), job.id)
return earlier
