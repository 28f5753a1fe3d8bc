#!lua flags=allow-oom
-- Record all that the model has written for a job so far. A write that arrives late changes nothing.
local job = load_held(args)
if not job then return 0 end
if job.text_token == args.token and #job.text >= #args.text then return 1 end
save(job, { text = args.text, text_token = args.token })
redis.call('PUBLISH', key.changes(), job.id)
return 1
