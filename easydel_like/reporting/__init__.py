"""Where a run's metrics go: the metrics file, loggers, the model card and the report."""
