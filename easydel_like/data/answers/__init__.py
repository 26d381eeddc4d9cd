"""Rows that hold a prompt and its answers: the data of preference training and of reward models.

`reading` finds them in a row, `drafting` writes them as text, and `fitting` finds what is scored.
"""
