#!lua flags=allow-oom
for id, bytes in pairs(args.sizes) do
  local owner = redis.call('HGET', key.job(id), 'owner')
  if owner then count_stored(owner, id, bytes) end
end
