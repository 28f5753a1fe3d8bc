#!lua flags=no-writes
local found = {}
for i, id in ipairs(args.ids) do
  local job = load(id)
  found[i] = job and snapshot(job) or false
end
return found
