"""Sandboxes for tests, and a server on loopback that speaks Sandbox Fusion's protocol."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from verl_ext.core.errors import UserError
from verl_ext.sandbox import Limits, open_sandbox

BACKENDS = "bubblewrap", "landlock"


def local_sandbox(backend="auto", packages=(), **limits):
    """A machine may lack one backend, but not both."""
    open_sandbox()
    try:
        return open_sandbox(Limits(**limits), backend=backend, packages=packages)
    except UserError as error:
        if "none works" not in str(error):
            raise
        pytest.skip(str(error))


def fenced(program):
    return f"Here it is:\n```python\n{program}\n```\nDone."


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request | {"path": self.path, "login": self.headers["Authorization"]})
            server.running += 1
            server.most_at_once = max(server.most_at_once, server.running)
        status, reply = server.faults.pop(0) if server.faults else (200, self._reply_to(request))
        with server.lock:
            server.running -= 1
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def _reply_to(self, request):
        limits = Limits(timeout_s=request["run_timeout"], memory_limit_mb=request["memory_limit_MB"])
        # Without a backend, a run in this process would have it ask this very server.
        result = open_sandbox(limits, backend="auto").run(request["code"], request["stdin"])
        status = "TimeLimitExceeded" if result.exceeded == "time" else "Finished"
        run = {"status": status, "return_code": result.exit_status, "stdout": result.stdout, "stderr": result.stderr}
        return {"status": "Success" if result.succeeded else "Failed", "message": "", "run_result": run}

    def log_message(self, *_):
        pass


@contextmanager
def fusion_server():
    """Its `faults` are pairs of a status and a reply, with which it answers the next requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/run_code"
        server.requests, server.faults, server.lock = [], [], threading.Lock()
        server.running = server.most_at_once = 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
