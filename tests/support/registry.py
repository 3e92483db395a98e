"""The two routes of a Confluent schema registry that a producer and a consumer use.

No registry server is in the package registries, so this stands in for one.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["schema"]
        self._answer(200, {"id": 7})

    def do_GET(self):
        if self.path.startswith("/schemas/ids/7"):
            self._answer(200, {"schema": self.server.schema})
        else:
            self._answer(404, {"error_code": 404, "message": "Not found"})

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
