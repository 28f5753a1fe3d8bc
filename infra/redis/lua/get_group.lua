#!lua flags=no-writes
return group_snapshot(args.scope)
