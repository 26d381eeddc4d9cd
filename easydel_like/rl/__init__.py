"""Updates made of the model's own samples: rollouts, rewards and rounds. It is a `Source`."""
