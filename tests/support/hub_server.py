"""A Hugging Face hub on loopback, which speaks as much of its protocol as downloads need."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.gated = {}, set()
        self.requests = []  # of (method, path, user agent)

    def push(self, name, folder):
        """Make a folder's files the head of `main`, and return the commit."""
        files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.repositories.setdefault(name, {}).update(
            dict.fromkeys(["main", commit], (commit, files))
        )
        return commit

    def downloads(self, file):
        return sum(method == "GET" and path.endswith(file) for method, path, _ in self.requests)


def _entry(file):
    name, data = file
    entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry if name.endswith(".json") else entry | {"lfs": large}


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path, self.headers["User-Agent"]))
        path = urlsplit(self.path).path.removeprefix("/api/models")
        name, action, rest = re.split("/(resolve|tree)/", path[1:], maxsplit=1)
        revision, _, file = map(unquote, rest.partition("/"))
        if name in self.server.gated:
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        if name not in self.server.repositories:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in self.server.repositories[name]:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.repositories[name][revision]
        if action == "tree":
            return self._answer(200, {}, json.dumps([*map(_entry, files.items())]).encode())
        if file not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        tag = hashlib.sha256(files[file]).hexdigest()
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{tag}"'}, files[file])

    do_GET = do_HEAD

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_arguments):
        pass


@contextmanager
def serving_hub(cache, monkeypatch):
    """The hub's client in this process talks to it alone, with its own defaults and no token."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield hub
        hub.shutdown()
