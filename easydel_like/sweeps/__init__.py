"""Sweeps: many runs for the set-up of one. docs/guides/sweeps.md describes them."""
