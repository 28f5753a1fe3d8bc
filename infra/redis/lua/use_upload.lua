#!lua flags=allow-oom
-- An uploaded file's record. Its retention starts again.
redis.call('ZADD', key.retained('uploads'), 'XX', latest, args.owner .. '/' .. args.id)
return redis.call('HGET', key.uploads(args.owner), args.id)
