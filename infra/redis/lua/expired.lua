#!lua flags=no-writes
return due_by(key.retained(args.part), earliest - args.age_seconds, args.limit)
