#!lua flags=allow-oom
for _, record in ipairs(args.records) do redis.call('HSET', unpack(record)) end
