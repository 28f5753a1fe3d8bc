"""What `inkmill up` needs to run a whole service on one machine."""
