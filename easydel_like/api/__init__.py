"""The verbs that need no trainer: `generate`, `export` and `plan`. Each is also a command."""
