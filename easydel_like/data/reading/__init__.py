"""Rows from files, the hub and Python objects."""
