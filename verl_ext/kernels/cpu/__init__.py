"""The learner's CPU tuning, behind the `Kernels` interface. Start at `kernels.py`."""
