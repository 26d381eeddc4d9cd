"""The EasyDeL and TRL front ends.

They translate into the run configuration, and hold no training logic.
"""
