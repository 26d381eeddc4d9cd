"""Vision towers. `tower.py` runs any of them, and each of the other files describes one."""
