#!lua
-- Ask before fetching and decoding a job's files.
local refused = refusal()
if refused then return refused end
if args.per_minute then redis.call('SET', key.receipt(CALL), 1, 'EX', 30) end
return { 'admitted', '' }
