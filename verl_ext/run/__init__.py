"""Preparing a run, and its loop with validation, saving and restarts. Start at `trainer.py`."""
