"""Errors that end a run without being the user's mistake. This module imports nothing heavy."""


class TrainingDiverged(RuntimeError):
    """Raised when `max_skipped_steps` updates in a row had a gradient that was not finite.

    The checkpoints written before it are intact.

    Example:
      >>> try:
      ...     easydel_like.train("job.yaml")
      ... except easydel_like.TrainingDiverged:
      ...     easydel_like.train("job.yaml", learning_rate=1e-5, output_dir="slower")
    """
