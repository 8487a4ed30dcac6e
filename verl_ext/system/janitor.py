"""Run as `janitor.py FOLDER PID...`: when its standard input closes, it ends those processes and removes the folder.

If the driver is killed outright, Ray's agents would otherwise spend a minute trying to report that to a dead cluster.
"""

import logging
import shutil
import sys
import time
from contextlib import suppress

import psutil

PATIENCE_S = 30


def alive(process: psutil.Process) -> bool:
    """A process whose first thread has ended shows as a zombie, while its last may still hold memory and sockets."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = list(processes)
    for process in processes:
        with suppress(psutil.Error):
            found += process.children(recursive=True)
    return found


def end(processes: list[psutil.Process]) -> None:
    """Kill them and wait, since a kill takes a while. Their exit statuses are left for their parents."""
    for process in processes:
        with suppress(psutil.Error):  # psutil also notices if the id now belongs to another process
            process.kill()
    deadline = time.monotonic() + PATIENCE_S
    while (left := [process.pid for process in processes if alive(process)]) and time.monotonic() < deadline:
        time.sleep(0.01)
    if left:
        logging.getLogger(__name__).warning("The processes %s still run %d s after a kill.", left, PATIENCE_S)


if __name__ == "__main__":
    watched = [process for process in psutil.process_iter() if str(process.pid) in sys.argv[2:]]
    sys.stdin.read()
    end(with_descendants(watched))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
