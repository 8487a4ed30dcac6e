"""The workers as the driver sees them, and the runtimes that place them. Start at `workers.py`."""
