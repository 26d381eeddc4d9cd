"""The parts of a layer that move information between tokens. Each kind has a file of its own."""
