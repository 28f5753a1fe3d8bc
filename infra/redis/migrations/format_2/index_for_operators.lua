#!lua flags=allow-oom
-- List every job among everyone's, and book the open ones. Returns the next cursor.
local page = redis.call('SCAN', args.cursor, 'MATCH', key.job('*'), 'COUNT', args.limit)
for _, name in ipairs(page[2]) do
  local job = load(name:match('job_.*'))
  if job then
    list_job(job, 'any')
    list_job(job, job.status)
    if not job.finished and not job.booked then book(job, job.cost) end
  end
end
return page[1]
