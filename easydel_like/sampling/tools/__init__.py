"""Answers of several turns, between which the user's tools run."""
