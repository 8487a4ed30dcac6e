"""A fork server's loop: it forks a child, called a fork, for each connection, and cleans up after those children."""

import gc
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from verl_ext.processes.tree import kill_trees

logger = logging.getLogger(__name__)
_REAP_INTERVAL_S = 0.1
_NO_CHILDREN_STATUS = 99
"""The exit status of a fork that leaves no process behind. It spares the server a search through all processes.

It is not 0, so that a fork which exits in any other way, as by the user's `os._exit(0)`, causes that search.
"""


def fork_for_each(channel: socket.socket, next_connection: Callable[[], socket.socket]) -> socket.socket:
    """Fork for each connection that `next_connection` reads from `channel`. In the fork, return that connection.

    The server itself stays here until `next_connection` raises. If it is a subreaper (`tree.adopt_orphans`), it also
    kills any processes that a fork leaves behind.
    """
    gc.freeze()  # Otherwise each fork's garbage collector would write to, and so copy, every shared page.
    expected_children = {child.pid for child in psutil.Process().children(recursive=True)}
    channel.settimeout(_REAP_INTERVAL_S)
    while True:
        _reap(expected_children)
        try:
            connection = next_connection()
        except TimeoutError:
            continue
        try:
            pid = os.fork()
        except OSError as error:
            logger.error("Cannot fork a process: %s", error)
        else:
            if pid == 0:
                channel.close()
                return connection
            expected_children.add(pid)
        connection.close()


def exit_fork() -> NoReturn:
    """End a fork at once, without the exit handlers that it inherited from the server.

    A fork is a subreaper too, so even a daemon that it started is still its child.
    """
    try:
        os.waitpid(-1, os.WNOHANG)  # raises if this process has no children
    except ChildProcessError:
        os._exit(_NO_CHILDREN_STATUS)
    os._exit(0)


def _reap(expected_children: set[int]) -> None:
    """Collect the forks that have ended. Any unexpected child is an orphan of one of them, and is killed."""
    may_have_orphans = False
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:  # the remaining children still run
                break
            expected_children.discard(pid)
            may_have_orphans |= os.waitstatus_to_exitcode(status) != _NO_CHILDREN_STATUS
    if may_have_orphans:
        kill_trees(child for child in psutil.Process().children() if child.pid not in expected_children)
