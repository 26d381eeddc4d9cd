"""Generation: from prompts to answers, for a person to read or for a run to learn from."""
