"""Generation: from prompts to answers. It is for checking a result, not for serving."""
