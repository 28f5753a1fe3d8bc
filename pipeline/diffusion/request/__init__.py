"""Checks a picture job's input, and fills in its defaults. No torch here."""
