"""The compiled train step, with its inputs and its metrics. `train` and `plan` both build it."""
