"""Where a run's figures go: the metrics file, loggers, the model card and the report."""
