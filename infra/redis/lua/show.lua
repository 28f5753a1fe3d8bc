#!lua
if not load_held(args) then return end
redis.call('SET', key.preview(args.id), args.preview, 'EX', 30)
redis.call('PUBLISH', key.changes(), args.id)
