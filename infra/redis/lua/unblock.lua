#!lua flags=allow-oom
-- Enqueue a blocked job with its final order, or end it with `args.failure`.
local job = load(args.id)
if not job or job.finished or not job.blocked then return end
if args.failure then return settle(job, 'failed', args.failure) end
clear_block(job)
save(job, { data = args.data, cost = args.cost, output_count = args.outputs, parent_seeds = false })
assign_queue(job, args.needs)
arrive(job, args.window_seconds)
