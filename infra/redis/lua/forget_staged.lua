#!lua flags=allow-oom
redis.call('ZREM', key.staged(args.destination), unpack(args.staged))
