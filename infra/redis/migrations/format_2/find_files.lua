#!lua flags=no-writes
-- The next cursor, and some of the orders and uploads that name files, each as its hash, field and text.
local page = redis.call('SCAN', args.cursor, 'MATCH', 'inkmill:2:*', 'COUNT', args.limit, 'TYPE', 'hash')
local records = {}
for _, name in ipairs(page[2]) do
  if name:find(key.job(''), 1, true) == 1 then
    local order = redis.call('HGET', name, 'order')
    if order and order:find('"files":', 1, true) then records[#records + 1] = { name, 'order', order } end
  elseif name:find(key.uploads(''), 1, true) == 1 then
    for id, upload in pairs(read_hash(name)) do records[#records + 1] = { name, id, upload } end
  end
end
return { page[1], records }
