"""Tests the devices, kernels, hosts and output folder that are at hand. See docs/check.md."""
