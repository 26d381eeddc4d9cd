"""The trainers that TRL keeps under this name: `orpo`, `cpo` and `gkd`."""
