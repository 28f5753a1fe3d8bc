-- What each owner has stored: `files` in the store, and `records` in Redis that made no output.

local RECORD_BYTES = 1000 -- what a record and its indexes take, beside its own text
local RECORDS_SHARE = 0.01 -- of max_stored_bytes, since memory is dearer than disk
local LEAST_RECORDS_BYTES = 1e6

-- The bytes that are counted under one name, for its files and for its record.
local function stored_under(owner, name)
  local files, records = (redis.call('HGET', key.stored(owner), name) or '0 0'):match('(%d+) (%d+)')
  return tonumber(files), tonumber(records)
end

-- Set what is counted under a name, so a repeat adds nothing. Nil leaves that part as it is.
local function count_stored(owner, name, files, records)
  local stored = key.stored(owner)
  local old_files, old_records = stored_under(owner, name)
  files = files or old_files
  records = records or old_records
  for total, growth in pairs({ files = files - old_files, records = records - old_records }) do
    if growth ~= 0 and redis.call('HINCRBY', stored, total, growth) == 0 then redis.call('HDEL', stored, total) end
  end
  if files + records == 0 then return redis.call('HDEL', stored, name) end
  redis.call('HSET', stored, name, files .. ' ' .. records)
end

-- Whether an owner may store `bytes` under a name. Returns nothing if so, else the outcome and the limit.
local function storage_refusal(owner, name, bytes)
  local limit = tonumber(api_key_of(owner).quota.max_stored_bytes)
  if not limit then return end
  local files, records = unpack(redis.call('HMGET', key.stored(owner), 'files', 'records'))
  if bytes > 0 and (files or 0) - stored_under(owner, name) + bytes > limit then
    return { 'files_full', tostring(limit) }
  end
  local records_limit = math.max(LEAST_RECORDS_BYTES, math.floor(limit * RECORDS_SHARE))
  if tonumber(records or 0) >= records_limit then return { 'records_full', tostring(records_limit) } end
end
