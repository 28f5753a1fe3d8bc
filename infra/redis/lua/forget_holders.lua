#!lua flags=allow-oom
redis.call('UNLINK', key.holders(args.owner))
