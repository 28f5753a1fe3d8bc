#!lua
-- The one script that adds work, so without `allow-oom`: a full Redis refuses new jobs and finishes the rest.
local refused = refusal()
if refused then return refused end

local job = { id = args.id }
save(job, {
  order = args.order, native_only = args.native_only and 1,
  owner = args.owner, model = args.model, priority = args.priority,
  cost = args.cost, output_count = args.outputs, max_attempts = args.max_attempts,
  fingerprint = args.fingerprint, receiver = args.receiver, group = args.group, created = now,
  deadline = args.deadline_seconds and now + args.deadline_seconds,
  serial = redis.call('HINCRBY', key.installation(), 'serial', 1),
})
list_job(job, 'any')
if args.input_bytes > 0 then count_stored(job.owner, job.id, args.input_bytes) end
if job.deadline then redis.call('ZADD', key.deadlines(), job.deadline, job.id) end
if job.group then join_group(job) end
local retried = args.retry_of and load(args.retry_of)
if retried then save(retried, { retried_as = job.id }) end
book(job, job.cost)
count(job, 'submitted')
if args.parents then block(job, args.parents) else arrive(job, args.window_seconds) end
return { 'accepted', snapshot(job) }
