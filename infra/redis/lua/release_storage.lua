#!lua flags=allow-oom
count_stored(args.owner, args.name, 0, 0)
