#!lua flags=allow-oom
-- Set a value that the whole installation shares, and return the one that holds.
redis.call(args.replace and 'HSET' or 'HSETNX', key.installation(), args.name, args.value)
return redis.call('HGET', key.installation(), args.name)
