"""What runs in the user's kernel: whether trials may start, and hearing the server. No edit is run here."""
