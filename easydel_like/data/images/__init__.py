"""Images in rows: finding them, reading them, and the tokens and patches that they become."""
