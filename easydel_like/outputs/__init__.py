"""What a run stores: its folder, its checkpoints and its exports; and opening them again."""
