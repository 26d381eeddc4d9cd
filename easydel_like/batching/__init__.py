"""Groups of examples into the rows of a batch. Nothing here knows a method.

`batches` says which stored groups each update takes, and which share a row. `rows` writes any
update's groups into arrays, and holds a prompt once where it can.
"""
