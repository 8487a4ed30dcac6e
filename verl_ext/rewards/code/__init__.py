"""The scorer for code. It runs a response's last code block in the sandbox, against the tests in the ground truth.

`cases.py` reads the truth, and `python_tests.py` completes a test that is written in Python. `scorer.py` runs each
case, and `runner.py` gives it the run's sandbox. `harness/` is what runs inside the sandbox for a test in Python.
"""
