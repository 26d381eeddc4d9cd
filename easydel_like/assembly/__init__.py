"""A model as three frozen values: its `ModelSpec`, its `Weights` and its `ModelAssets`."""
