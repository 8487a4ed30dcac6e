"""`python -m recipes.dapo KEY=VALUE ...`"""

import sys

from verl_ext.config.command_line import read_command_line
from verl_ext.exit_status import run_command


def main() -> None:
    for config, notes in read_command_line(sys.argv[1:]):
        from verl_ext.launch import launch  # slow to import, so only once the config is known to be good

        launch(config, notes)


if __name__ == "__main__":
    sys.exit(run_command(main))
