#!lua flags=allow-oom
-- If a job holds the destination `args.key`, keep other jobs from it while its file is deleted, and return 1.
-- With `args.deleted`, forget it.
local ERASING_SECONDS = 60
local job = load(args.id)
local holder = job and cjson.decode(redis.call('HGET', key.holders(job.owner), args.key) or 'false')
if not holder or holder.serial ~= job.serial then return 0 end
if args.deleted then return redis.call('HDEL', key.holders(job.owner), args.key) end
holder.erasing_until = now + ERASING_SECONDS
redis.call('HSET', key.holders(job.owner), args.key, cjson.encode(holder))
return 1
