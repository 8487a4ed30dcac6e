"""The Ray runtime, which is the only code that imports Ray. Start at `runtime.py`."""
