#!lua flags=no-writes
-- The ids of the jobs that have any of `args.serials`.
local ids = {}
for _, serial in ipairs(args.serials) do
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', key.owned('*', 'any'), serial, serial)) do
    ids[#ids + 1] = id
  end
end
return ids
