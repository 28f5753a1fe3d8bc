#!lua flags=allow-oom
redis.call('HSET', key.cards(), args.model, args.card)
redis.call('HSET', key.load(args.model), 'warm_pace', args.pace)
