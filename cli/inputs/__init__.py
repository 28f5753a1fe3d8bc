"""From what a person typed or saved to a job's input."""
