"""The TRL door. Its public names are in `easydel_like.trl`."""
