#!lua flags=allow-oom
-- Remove every trace of an ended job, but for what it added to its owner's usage and its group's counts.
local job = load(args.id)
if job then
  if not job.finished then return 0 end
  leave(job)
  unlist_job(job, 'any')
  if job.group then
    redis.call('ZREM', key.owned(scope_of(job), 'any'), job.id)
    redis.call('ZREM', key.owned(scope_of(job), job.status), job.id)
  end
  if job.receiver then schedule_webhook(job.id, job.receiver, nil) end
  for _, destination in ipairs(cjson.decode(job.placed or '[]')) do
    local holder = redis.call('HGET', key.holders(job.owner), destination)
    if holder and cjson.decode(holder).serial == job.serial then
      redis.call('HDEL', key.holders(job.owner), destination)
    end
  end
  local moved = job.aside and redis.call('HGET', key.holders(job.owner), job.aside)
  if moved and cjson.decode(moved).mover == job.id then redis.call('HDEL', key.holders(job.owner), job.aside) end
  redis.call('DEL', key.job(job.id))
  count_stored(job.owner, job.id, 0, 0)
  unmirror_job(job)
end
redis.call('ZREM', key.retained('records'), args.id)
redis.call('ZREM', key.retained('files'), args.id)
return 1
