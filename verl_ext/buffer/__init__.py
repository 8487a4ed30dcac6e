"""Turning finished groups into batches, in draw order. Start at `replay.py`."""
