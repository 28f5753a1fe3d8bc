#!lua flags=allow-oom
redis.call('SET', key.chore(args.chore), CALL, 'NX', 'PX', args.milliseconds)
return redis.call('GET', key.chore(args.chore)) == CALL
