"""The process and its machine: hosts, chips, signals and memory.

Every process-wide side effect of the library is in this package.
docs/internals/architecture.md lists them.
"""
