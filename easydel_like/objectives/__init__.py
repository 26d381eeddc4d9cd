"""What training minimises. Each objective is one file on the `TrainingObjective` protocol."""
