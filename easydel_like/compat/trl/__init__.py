"""The TRL front end. Its public names are in `easydel_like.trl`."""
