"""The names, formats and calling conventions of other trainers, so that what was written for them works here.

These modules describe verl and TRL. They import nothing of ours but `core`, so any layer may use them.
"""
