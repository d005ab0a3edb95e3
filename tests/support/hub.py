"""A stand-in for the Hugging Face Hub, which serves one folder as `test/tiny` and has a gated `test/gated`."""

import contextlib
import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        model, _, rest = self.path.removeprefix("/").partition("/resolve/")
        path = self.server.folder / rest.rpartition("/")[2]
        data = b""
        if model == "test/gated":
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
        for name, value in (headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hub(folder, home):
    """`asked` lists the paths that were requested. `variables` point a process here, with its cache in `home`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.asked, server.is_mirror = folder, [], False
        server.variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        server.variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(home)}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
