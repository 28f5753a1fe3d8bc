#!lua flags=allow-oom
-- Forget a voice, unless a new one has taken its name since the caller read it.
local record = redis.call('HGET', key.voices(args.owner), args.id)
if not record or cjson.decode(record).key ~= args.file then return end
redis.call('HDEL', key.voices(args.owner), args.id)
count_stored(args.owner, args.id, 0, 0)
