#!lua
-- Add one chunk of a job's audio. A call that is repeated, or that would leave a gap, adds nothing.
local job = load_held(args)
if not job then return 0 end
-- The stored file is what lasts, so no listener should wait for Redis's disk.
redis.set_repl(redis.REPL_REPLICA)
local chunks = key.audio(job.id, job.token)
if redis.call('LLEN', chunks) ~= args.index then return 1 end
redis.call('RPUSH', chunks, ARGV[#ARGV])
if args.index == 0 then save(job, { playing = args.content_type }) end
redis.call('PUBLISH', key.changes(), job.id)
return 1
