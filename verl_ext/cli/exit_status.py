"""The frame around every command: plain logging, and an exit status for each way of ending."""

import gc
import logging
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from verl_ext.core.errors import RunError
from verl_ext.core.text import safe_message
from verl_ext.system.signals import stopping_on_signals

logger = logging.getLogger("verl_ext")


class PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + safe_message(super().format(record))


def configure_logging() -> None:
    """Send our messages to stderr, unless they already have somewhere to go."""
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(PlainFormatter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # libraries add root handlers, which would repeat every line


def exit_after(function: Callable[[], object]) -> NoReturn:
    """Run a command as the whole of this process."""
    gc.set_threshold(50_000)  # at the default, a fifth of the imports' time goes to looking for garbage
    status = run_command(function)
    gc.freeze()  # or Python's exit spends a second looking for it among the modules
    sys.exit(status)


def run_command(function: Callable[[], object]) -> int:
    """Call `function` and return the exit status: its own if it returns an int, else 0."""
    configure_logging()
    try:
        with stopping_on_signals():
            result = function()
    except RunError as error:
        logger.error("%s", error)
        return error.exit_status
    except KeyboardInterrupt:
        logger.error("interrupted")
        return 128 + signal.SIGINT
    except Exception:
        logger.exception("the command failed unexpectedly")
        return 1
    return result if type(result) is int else 0
