"""Real servers and processes on loopback, for tests and benchmarks. Begin with `Cluster`."""
