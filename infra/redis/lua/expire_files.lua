#!lua flags=allow-oom
local job = load(args.id)
if redis.call('ZREM', key.retained('files'), args.id) == 1 and job then save(job, { files_expired = 1 }) end
