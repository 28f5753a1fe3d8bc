"""What `inkmill doctor` and `inkmill compare` try."""
