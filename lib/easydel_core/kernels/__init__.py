"""Pallas kernels, each beside the plain `jax.numpy` twin that is its oracle and its CPU and GPU path."""
