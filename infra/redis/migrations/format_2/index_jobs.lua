#!lua flags=allow-oom
-- Put open jobs in their lines, oldest first, and count the ended ones that 795f4e7 never added to usage.
-- Returns whether there may be more.

local function count_ended(job)
  add_ended_job_to_usage(job)
  save(job, { blocked = false })
  if job.group then
    list_in_group(job)
    count_end_in_group(scope_of(job), job.id, job.status)
  end
end

-- A job that was running goes back with its outputs, and is charged no attempt.
local function drop_claim(job)
  redis.call('ZREM', key.owned(job.owner, 'started'), job.id)
  save(job, { attempts = job.attempts - 1 })
  for field in ('token begun claimed left due playing step'):gmatch('%S+') do save(job, { [field] = false }) end
end

local function reopen(job)
  if job.token then drop_claim(job) end
  if job.deadline then redis.call('ZADD', key.deadlines(), job.deadline, job.id) end
  job.status = nil -- It stands in no line that it would have to leave.
  if not job.blocked then return enqueue(job) end
  local parents = {}
  for id in job.blocked:gmatch('%S+') do parents[#parents + 1] = id end
  block(job, parents)
end

-- 795f4e7 could erase a job without telling its group.
local function end_erased_jobs_in_groups()
  for id, scope in pairs(read_hash('inkmill:awaited')) do
    if redis.call('EXISTS', key.job(id)) == 0 then
      unlist_as_open(scope, id)
      count_end_in_group(scope, id, 'canceled')
    end
  end
  redis.call('UNLINK', 'inkmill:awaited')
end

local oldest = redis.call('ZPOPMIN', 'inkmill:unindexed', args.limit)
for i = 1, #oldest, 2 do
  local job = load(oldest[i])
  if job.run and not job.gpu_seconds then -- 795f4e7 recorded the time only there.
    save(job, { gpu_seconds = cjson.decode(job.run).gpu_seconds })
    add_usage(job, job.ended_at or stamp, 'gpu_seconds', job.gpu_seconds)
  end
  if job.finished then count_ended(job) else reopen(job) end
end
if not oldest[1] then end_erased_jobs_in_groups() end
return oldest[1] ~= nil
