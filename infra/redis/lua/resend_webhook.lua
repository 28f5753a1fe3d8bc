#!lua flags=allow-oom
-- Owe an ended job's webhook afresh, with the whole time for retries.
local job = load(args.id)
if not job then return false end
if job.finished and job.receiver and job.resend_call ~= CALL then
  save(job, { delivery = false, resent = now, resend_call = CALL })
  redis.call('ZREM', key.retained('records'), job.id)
  redis.call('ZREM', key.retained('files'), job.id)
  owe_webhook(job.id, job.receiver)
end
return snapshot(job)
