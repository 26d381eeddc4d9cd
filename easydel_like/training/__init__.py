"""The one trainer, and its loop. Every front end ends here."""
