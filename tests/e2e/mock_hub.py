"""As much of the Hugging Face hub's protocol as a download needs, on a local port."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "a" * 40


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def mock_hub(name, folder):
    """Serves `folder` as the model `name`. Gives the endpoint, and a list that fills with the downloaded files."""
    files, downloads = {file.name: file.read_bytes() for file in folder.iterdir()}, []
    tree = [{"type": "file", "path": path, "size": len(data), "oid": _digest(data)} for path, data in files.items()]
    model = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
    pages = {f"/{name}/resolve/{COMMIT}/{path}": data for path, data in files.items()}
    for suffix, content in {"": model, "/revision/main": model, f"/tree/{COMMIT}": tree}.items():
        pages[f"/api/models/{name}{suffix}"] = json.dumps(content).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = urlsplit(self.path).path
            body = pages.get(path, b"")
            self.send_response(200 if path in pages else 404)
            for header in {"Content-Length": len(body), "ETag": _digest(body), "X-Repo-Commit": COMMIT}.items():
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            if "/resolve/" in self.path:
                downloads.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloads
        finally:
            server.shutdown()
