"""Who may call, what they have uploaded, and what they have used."""
