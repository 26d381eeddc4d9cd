"""The parts of a layer that work on each token alone. Each kind has a file of its own."""
