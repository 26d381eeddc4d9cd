"""The races of race.py. The first of a race's `SIDES` is the one to beat."""
