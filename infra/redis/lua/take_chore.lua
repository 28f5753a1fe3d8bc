#!lua flags=allow-oom
-- It can be held for longer than a period only if the clock has gone back.
if redis.call('PTTL', key.chore(args.chore)) > args.milliseconds + 1000 then redis.call('DEL', key.chore(args.chore)) end
redis.call('SET', key.chore(args.chore), CALL, 'NX', 'PX', args.milliseconds)
return redis.call('GET', key.chore(args.chore)) == CALL
