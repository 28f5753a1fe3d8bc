"""What is each native model's own. No family imports another."""
