#!lua flags=no-writes
-- Those of `args.commands` that this connection's user may not run.
local refused = {}
for _, words in ipairs(args.commands) do
  if not redis.acl_check_cmd(unpack(words)) then refused[#refused + 1] = words end
end
return refused
