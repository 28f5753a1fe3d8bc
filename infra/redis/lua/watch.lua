#!lua flags=allow-oom
-- Ask, for a few seconds, for news of a job's steps, and perhaps for previews.
local job = load(args.id)
if not job or job.finished then return end
local field = args.previews and 'previewed_until' or 'watched_until'
if job.token and tonumber(job[field] or 0) <= now then
  redis.call('PUBLISH', key.worker_news(job.worker_name), 'watched')
end
save(job, { watched_until = now + args.seconds, [field] = now + args.seconds })
