#!lua flags=allow-oom
-- Extend each lease and record its job's progress. The reply says how each job stands.
local standings, cost_left, held = {}, args.other_cost, nil
for i, progress in ipairs(args.jobs) do
  meter(progress.token, progress.gpu_seconds)
  local job = load_held(progress)
  standings[i] = 'lost'
  if job then
    local moved = tonumber(job.step or 0) ~= progress.step
    local watched = tonumber(job.watched_until or 0) > now
    redis.call('ZADD', key.leases(), now + args.lease_seconds, job.id)
    add_load(job, 'running', progress.cost_left - job.left)
    save(job, {
      step = progress.step, left = progress.cost_left,
      due = now + (progress.cost_ahead + progress.cost_left) * pace(job.model),
      begun = job.begun or progress.begun and 1,
    })
    redis.call('EXPIRE', key.claim(job.token), CLAIM_RECORD_SECONDS)
    if job.begun then
      redis.call('ZREM', key.unbegun(level_of(job)), job.id)
    else
      redis.call('ZADD', key.unbegun(level_of(job)), now + progress.cost_ahead * pace(job.model), job.id)
    end
    held = job
    cost_left = cost_left + progress.cost_left
    if moved and watched then redis.call('PUBLISH', key.changes(), job.id) end
    standings[i] = tonumber(job.previewed_until or 0) > now and 'previewed' or watched and 'watched' or 'held'
  end
end
if held then set_free_at(held.worker_name, now + cost_left * pace(held.model)) end
return standings
