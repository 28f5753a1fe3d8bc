#!lua flags=allow-oom
-- Enqueue a blocked job with its final order, or end it with `args.failure`.
local job = load(args.id)
if not job or job.finished or not job.blocked then return end
if args.failure then
  if args.unless_copied and cjson.decode(job.parent_seeds or '{}')[tostring(args.unless_copied)] then return end
  end_job(job, 'failed', args.failure)
  return 1
end
clear_block(job)
save(job, {
  order = args.order, native_only = args.native_only and 1, cost = args.cost, output_count = args.outputs,
  parent_seeds = false,
})
book(job, job.cost)
arrive(job, args.window_seconds)
