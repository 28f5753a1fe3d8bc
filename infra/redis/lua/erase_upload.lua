#!lua flags=allow-oom
redis.call('HDEL', key.uploads(args.owner), args.id)
redis.call('ZREM', key.retained('uploads'), args.owner .. '/' .. args.id)
count_stored(args.owner, args.id, 0, 0)
