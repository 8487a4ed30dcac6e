"""The commands, and the implementation of the Python API."""
