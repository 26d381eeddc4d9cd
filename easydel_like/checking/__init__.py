"""Tests the devices, kernels, hosts and output folder at hand. See docs/guides/check.md."""
