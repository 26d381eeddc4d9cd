"""Compiles a job for a TPU slice that is not there, and finds settings that fit."""
