#!lua flags=allow-oom
-- End a worker's claim, one way or another.
local claim = key.claim(args.token)
meter(args.token, args.gpu_seconds)
local job = load_held(args)
if not job then return redis.call('HEXISTS', claim, 'ended') end
redis.call('HSET', claim, 'ended', 1)
redis.call('EXPIRE', claim, 300) -- long enough to recognise a repeat

if args.cost and args.cost > 0 then
  if args.gpu_seconds > 0 then add_to_balance(job, args.gpu_seconds, args.cost) end
  local load, memory = key.load(job.model), 0.95 -- the pace follows about the last twenty jobs
  redis.call('HSET', load,
    'seconds', number(load, 'seconds') * memory + args.gpu_seconds,
    'cost', number(load, 'cost') * memory + args.cost)
end

if args.outcome == 'released' then
  give_back(job, false)
elseif args.outcome == 'crashed' then
  save(job, { begun = args.begun and 1 })
  crash(job, args.failure)
else
  save(job, { run = args.run })
  end_job(job, args.outcome, args.failure)
end
return 1
