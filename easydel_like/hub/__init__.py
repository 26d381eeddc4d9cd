"""Hugging Face and PEFT files, read into device shards and written from them."""
