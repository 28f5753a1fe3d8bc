#!lua flags=no-writes
-- Some jobs of format 1, and the next cursor. RQ's other jobs, and those that have moved, have no `format`.
local page = redis.call('SCAN', args.cursor, 'MATCH', key.rq_job('job_*'), 'COUNT', args.limit, 'TYPE', 'hash')
local jobs = {}
for _, name in ipairs(page[2]) do
  local format, model, status, needs, data =
    unpack(redis.call('HMGET', name, 'format', 'model', 'status', 'needs', 'data'))
  if format then jobs[#jobs + 1] = { name:match('job_.*'), model, status, needs or '', data } end
end
return { page[1], jobs }
