"""A picture job's input: its fields, its checks and its defaults. No torch here."""
