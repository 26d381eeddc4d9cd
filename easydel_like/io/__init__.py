"""Files in folders and buckets. Nothing here knows what a model is."""
