"""Real servers and processes on loopback, for tests and benchmarks. `Cluster` is the way in."""
