#!lua flags=allow-oom
count_stored(args.owner, args.name, 0, 0)
redis.call('ZREM', key.retained('reservations'), args.owner .. '/' .. args.name)
