import signal
import subprocess
import sys

import psutil

from verl_ext.processes.tree import kill_and_wait

# Giving back its memory makes its death take a while.
HEAVY = """
import threading
memory = b"x" * 2**27
threading.Thread(target=threading.Event().wait).start()
print(flush=True)
input()
"""


def test_ended_processes_are_gone_and_their_parent_still_learns_how():
    with subprocess.Popen([sys.executable, "-c", HEAVY], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        kill_and_wait([psutil.Process(child.pid)])
        assert child.poll() == -signal.SIGKILL
