"""Batches made of the model's own samples: drawing them, scoring them and laying them out."""
