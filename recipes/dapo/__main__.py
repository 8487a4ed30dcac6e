"""`python -m recipes.dapo KEY=VALUE ...`"""

import gc
import sys

from verl_ext.cli.exit_status import run_command
from verl_ext.config.command_line import read_command_line


def main() -> None:
    # These are slow to import, so only once the config is known to be good.
    if len(jobs := read_command_line(sys.argv[1:])) > 1:
        from verl_ext.cli.sweep import sweep

        sweep(jobs)
    elif jobs:
        from verl_ext.cli.train import train

        train(*jobs[0])


if __name__ == "__main__":
    gc.set_threshold(50_000)  # at the default, a fifth of the imports' time goes to looking for garbage
    sys.exit(run_command(main))
