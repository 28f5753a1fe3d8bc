#!lua flags=no-writes
return due_by(key.retained(args.part), now - args.age_seconds, args.limit)
