"""Measures a model: on held-out data, on multiple-choice tasks, and by its sample answers."""
