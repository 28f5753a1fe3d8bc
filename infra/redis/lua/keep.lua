#!lua flags=allow-oom
-- Record one uploaded output, so that no later attempt makes it again. Safe to repeat.
meter(args.token, args.gpu_seconds)
local field = 'output:' .. args.index
if redis.call('HGET', key.job(args.id), field) == args.output then return 1 end
local job = load_held(args)
if not job then return 0 end
save(job, { [field] = args.output, run = args.run })
bill(args.token, load_claim(args.token), args.earned_seconds)
return 1
