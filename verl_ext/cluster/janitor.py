"""Run as `janitor.py FOLDER PID...`: when its standard input closes, it ends those processes and removes the folder.

If the driver is killed outright, Ray's agents would otherwise spend a minute trying to report that to a dead cluster.
"""

import shutil
import sys
from contextlib import suppress

import psutil


def with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = list(processes)
    for process in processes:
        with suppress(psutil.Error):
            found += process.children(recursive=True)
    return found


def end(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):  # psutil also notices if the id now belongs to another process
            process.kill()


if __name__ == "__main__":
    watched = [process for process in psutil.process_iter() if str(process.pid) in sys.argv[2:]]
    sys.stdin.read()
    end(with_descendants(watched))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
