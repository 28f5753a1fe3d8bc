#!lua flags=allow-oom
-- Record that a blocked job has its copies of one parent's outputs. Returns the job if it now has them all.
-- It then goes on counting as that parent's dependent until it is unblocked, so that a crash loses nothing.
local job = load(args.id)
if not job or job.finished or not job.blocked then return false end
local seeds = cjson.decode(job.parent_seeds or '{}')
local copied = next(args.seeds)
if copied and not seeds[copied] then count_stored(job.owner, job.id, stored_under(job.owner, job.id) + args.bytes) end
for file, seed in pairs(args.seeds) do seeds[file] = seed end
save(job, { parent_seeds = cjson.encode(seeds) })

local others = {}
for id in job.blocked:gmatch('%S+') do
  if id ~= args.parent then others[#others + 1] = id end
end
if not others[1] then return snapshot(job) end
save(job, { blocked = table.concat(others, ' ') })
redis.call('SREM', key.dependents(args.parent), job.id)
return false
