"""reasoning-gym's generators and scorers. The package is an optional dependency, and is imported only when used."""

SCHEME = "reasoning-gym"
"""What stands before `://NAME/SPLIT` in a list of files, and before `/NAME` in its rows' data source."""
