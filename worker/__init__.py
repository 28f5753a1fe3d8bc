"""One worker on one device: claim, step, upload, report."""
