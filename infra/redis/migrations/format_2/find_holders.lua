#!lua flags=no-writes
-- The next cursor, and some destinations, each with its holder.
local page = redis.call('SCAN', args.cursor, 'MATCH', key.holders('*'), 'COUNT', args.limit)
local found = {}
for _, name in ipairs(page[2]) do
  for destination, holder in pairs(read_hash(name)) do found[#found + 1] = { destination, holder } end
end
return { page[1], found }
