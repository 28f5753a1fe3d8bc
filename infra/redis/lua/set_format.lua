#!lua flags=allow-oom
redis.call('HSET', key.format(), 'format', args.value)
