"""The EasyDeL and TRL doors. They translate into the run configuration, and hold no training logic."""
