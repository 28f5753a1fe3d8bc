#!lua flags=allow-oom
-- Record which job holds each destination. In format 1, that was the last to succeed. Returns the next cursor.
local function displace(job, index)
  local displaced = cjson.decode(redis.call('HGET', key.job(job.id), 'displaced') or '[]')
  displaced[#displaced + 1] = index
  save(job, { displaced = cjson.encode(displaced) })
end

local function record(job, destination)
  local stem, extension = destination:match('^(.*)(%.[^.]*)$')
  local placed = {}
  for index = 0, job.output_count - 1 do
    local name = index == 0 and destination or stem .. '-' .. (index + 1) .. extension
    name = 'destinations/' .. job.owner .. '/' .. name
    placed[index + 1] = name
    local holder = cjson.decode(redis.call('HGET', key.holders(job.owner), name) or 'false')
    local rival = holder and load(holder.job)
    if rival and tonumber(rival.finished) > tonumber(job.finished) then
      displace(job, index)
    else
      if rival then displace(rival, holder.index) end
      redis.call('HSET', key.holders(job.owner), name,
        cjson.encode({ job = job.id, serial = job.serial, index = index }))
    end
  end
  save(job, { placed = cjson.encode(placed) })
end

local page = redis.call('SCAN', args.cursor, 'MATCH', key.job('*'), 'COUNT', args.limit)
for _, name in ipairs(page[2]) do
  local job = load(name:match('job_.*'))
  local destination = job and job.status == 'finished' and not job.placed and cjson.decode(job.order).destination
  if type(destination) == 'string' then record(job, destination) end
end
return page[1]
