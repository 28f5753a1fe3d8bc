#!lua flags=allow-oom
-- Give some of format 1's keys their new names, or drop them. Returns the next cursor.
local function words(text)
  local set = {}
  for word in text:gmatch('%S+') do set[word] = word end
  return set
end

local RENAMED = words('cards gaps group load owned owned_groups rate retained staged totals uploads usage')
RENAMED.usage_owners, RENAMED.file_rate = 'usage_owners', 'upload_rate'
-- These follow from the jobs, which are indexed next, or belong to processes that have stopped.
local DROPPED = words([[
  alive audio balances capabilities capable caught_up claim deadlines dependents ended_parents fair_clocks
  lanes leases line owner_line owner_weights preview ready receipt special_queues spent turns unbegun willing
]])

local function move_group_webhooks(lane, receiver)
  local owed = redis.call('ZRANGE', lane, 0, -1, 'WITHSCORES')
  for i = 1, #owed, 2 do schedule_webhook(owed[i], receiver, owed[i + 1]) end
end

local page = redis.call('SCAN', args.cursor, 'MATCH', 'inkmill:*', 'COUNT', args.limit)
for _, name in ipairs(page[2]) do
  local kind, rest = name:match('^inkmill:([^:]*)(.*)')
  if kind == 'lane' then
    move_group_webhooks(name, rest:sub(2))
  elseif kind == 'load' then
    redis.call('HDEL', name, 'running', 'held', 'blocked', unpack(PRIORITIES))
  end
  if RENAMED[kind] and redis.call('EXISTS', name) == 1 then
    redis.call('RENAMENX', name, 'inkmill:2:' .. RENAMED[kind] .. rest)
  end
  if RENAMED[kind] or DROPPED[kind] or kind == 'lane' then redis.call('UNLINK', name) end
end
return page[1]
