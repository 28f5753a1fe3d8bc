"""The version of both distributions, `inkmill` and `inkmill-client`."""

VERSION = "0.2.0"
