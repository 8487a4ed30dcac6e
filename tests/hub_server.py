"""A loopback server with as much of the Hugging Face hub's HTTP API as `datasets` needs to read a data set."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info|refs)(?:/([^/]+)(?:/(.*))?)?)?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.branches, self.tokens, self.is_down, self.requests = {}, {}, {}, False, 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def variables(self, home):
        """The environment of a client that knows no other hub, and has its caches under `home`."""
        caches = {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_DATASETS_CACHE": home / "datasets"}
        endpoint = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "NO_PROXY": "127.0.0.1",
            "HF_HUB_OFFLINE": "0",
        }
        return endpoint | {name: str(path) for name, path in caches.items()}

    def upload(self, name, files, branch="main"):
        """Point the branch at a new commit with these files, and return that commit."""
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[name, commit] = {path: c.encode() if isinstance(c, str) else c for path, c in files.items()}
        self.branches.setdefault(name, {})[branch] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests += 1
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if hub.is_down:
            return None
        if not (match := _API.fullmatch(url.path) or _FILE.fullmatch(url.path)):
            return self._send(b"", 404)
        name, action, revision, path = (unquote(part or "") for part in match.groups())
        is_allowed = name not in hub.tokens or self.headers.get("Authorization") == f"Bearer {hub.tokens[name]}"
        if name not in hub.branches or not is_allowed:
            return self._send(b"", 404, {"X-Error-Code": "RepoNotFound"})
        if action == "refs":
            branches = [{"name": b, "ref": f"refs/heads/{b}", "targetCommit": c} for b, c in hub.branches[name].items()]
            return self._send({"branches": branches, "tags": [], "converts": []})
        commit = hub.branches[name].get(revision or "main", revision)
        if (files := hub.commits.get((name, commit))) is None:
            return self._send(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        if action in ("", "revision"):
            return self._send({"id": name, "sha": commit})
        entries = _entries(files)
        if action == "paths-info":
            paths = (json.loads(body) if body.startswith("{") else parse_qs(body))["paths"]
            return self._send([entries[path] for path in paths if path in entries])
        if path and path not in entries:
            return self._send(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if action == "tree":
            pattern = re.escape(f"{path}/".lstrip("/")) + (".+" if "recursive=true" in url.query.lower() else "[^/]+")
            return self._send([entry for place, entry in entries.items() if re.fullmatch(pattern, place)])
        headers = {"X-Repo-Commit": commit, "ETag": f'"{entries[path]["oid"]}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(files[path][int(span[1]) : int(span[2]) + 1], 206, headers)
        return self._send(files[path], 200, headers)

    do_HEAD = do_POST = do_GET

    def _send(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


def _entries(files):
    folders = {path[:at] for path in files for at, letter in enumerate(path) if letter == "/"}
    entries = {folder: {"type": "directory", "path": folder, "oid": "0" * 40} for folder in sorted(folders)}
    return entries | {
        path: {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for path, content in files.items()
    }
