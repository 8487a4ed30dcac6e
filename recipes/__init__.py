"""Training recipes, each run as `python -m recipes.<name>`."""
