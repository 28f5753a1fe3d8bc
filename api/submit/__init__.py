"""From a request's body to a job in its queue."""
