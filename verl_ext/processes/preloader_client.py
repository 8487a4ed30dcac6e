"""`preloader_client.py SOCKET SCRIPT ARGUMENT...` has the server of `preloader.py` run a script, and waits for its end.

It runs once for each script, so it imports nothing of ours and starts quickly.
"""

import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

STANDARD_STREAMS = [0, 1, 2]
STARTED = b"!"


def _main(address: str, *command: str) -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"?"], STANDARD_STREAMS)  # Descriptors can only be sent along with a byte.
        request = {"command": command, "folder": str(Path.cwd()), "environment": dict(os.environ)}
        server.sendall(json.dumps(request).encode() + b"\n")
        if server.recv(1) == STARTED:
            server.recv(1)  # This returns when the script's process ends.
            return
    os.execv(sys.executable, [sys.executable, *command])  # The server has died, which must not end a run.


if __name__ == "__main__":
    _main(*sys.argv[1:])
