"""`python -m recipes.dapo KEY=VALUE ...`"""

import sys

from verl_ext.cli.exit_status import exit_after
from verl_ext.config.command_line import read_command_line


def main() -> None:
    # The imports below are slow, so they wait until the config is known to be valid.
    if len(jobs := read_command_line(sys.argv[1:])) > 1:
        from verl_ext.cli.sweep import sweep

        sweep(jobs)
    elif jobs:
        from verl_ext.cli.train import train

        train(*jobs[0])


if __name__ == "__main__":
    exit_after(main)
