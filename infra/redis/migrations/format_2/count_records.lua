#!lua flags=allow-oom
-- Count uploads, groups and the jobs that did not succeed as stored. Returns the next cursor.
local page = redis.call('SCAN', args.cursor, 'MATCH', 'inkmill:2:*', 'COUNT', args.limit, 'TYPE', 'hash')
for _, name in ipairs(page[2]) do
  local kind, rest = name:match('^inkmill:2:([^:]+):(.+)$')
  if kind == 'job' then
    local job = load(rest)
    if job and job.finished then count_fruitless(job) end
  elseif kind == 'group' then
    local group = load_group(rest)
    if group then count_stored(group.owner, 'group:' .. group.name, 0, RECORD_BYTES) end
  elseif kind == 'uploads' then
    for id, upload in pairs(read_hash(name)) do count_stored(rest, id, cjson.decode(upload).bytes, RECORD_BYTES) end
  end
end
return page[1]
