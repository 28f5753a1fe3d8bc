release: inkmill migrate
web: inkmill api --host 0.0.0.0
worker: inkmill worker
