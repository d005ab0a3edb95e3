"""A stand-in for the Hugging Face Hub, which serves one directory as `test/tiny` and has a gated `test/gated`."""

import contextlib
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        model, _, rest = self.path.removeprefix("/").partition("/resolve/")
        name = rest.partition("/")[2]
        path = self.server.directory / name
        data = b""
        if name in self.server.failures:
            status, headers = self.server.failures[name]
        elif self.path.startswith("/api/models/test/tiny"):
            status, headers, data = 200, {}, json.dumps(self._describe()).encode()
        elif model == "test/gated":
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif model != "test/tiny":
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif not path.is_file():
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        else:
            data = path.read_bytes()
            status, headers = 200, {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}

        if status == 404 and self.server.is_mirror:
            headers = {}
        self.send_response(status)
        for header, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(data)}).items():
            self.send_header(header, value)
        self.end_headers()
        return data

    def _describe(self):
        """What `hf download` asks for before it fetches a whole model."""
        directory = self.server.directory
        sizes = {
            str(path.relative_to(directory)): path.stat().st_size for path in directory.rglob("*") if path.is_file()
        }
        if "/tree/" in self.path:
            return [{"type": "file", "path": name, "size": size, "oid": COMMIT} for name, size in sizes.items()]
        return {"id": "test/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in sizes]}

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hub(directory, home):
    """`asked` lists the paths that were requested. `variables` point a process here, with its cache in `home`.

    `failures` maps a file's name to the status and the headers that a request for it gets.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.directory, server.asked, server.is_mirror = directory, [], False
        server.failures = {}
        server.variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        server.variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(home)}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
