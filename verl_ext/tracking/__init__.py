"""What a run records and shows: metrics, warnings, loggers and the report. Start at `tracker.py`."""
