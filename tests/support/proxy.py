"""A reverse proxy that serves a server under a path, as an ingress does."""

import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_OWN_HEADERS = ("connection", "content-length", "transfer-encoding", "host", "date", "server")


class PathProxy:
    """`url` ends in `prefix`. Set `upstream_port` before the first request. Other paths get 404."""

    def __init__(self, prefix):
        self.upstream_port = None
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def forward(self):
                if not self.path.startswith(f"{prefix}/"):
                    return self.send_error(404)
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                upstream = HTTPConnection("127.0.0.1", proxy.upstream_port, timeout=120)
                try:
                    upstream.request(
                        self.command,
                        self.path.removeprefix(prefix),
                        body,
                        dict(_passed(self.headers.items())),
                    )
                    answer = upstream.getresponse()
                    content = answer.read()
                except OSError:
                    return self.send_error(502)
                finally:
                    upstream.close()
                self.send_response(answer.status)
                for name, value in (*_passed(answer.getheaders()), ("Content-Length", len(content))):
                    self.send_header(name, value)
                self.end_headers()
                return self.wfile.write(content)

            do_GET = do_POST = forward

            def log_message(self, *_):
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 64

            def handle_error(self, *_):
                """A browser hangs up on requests that it no longer needs."""

        self._server = Listener(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}{prefix}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def _passed(headers):
    return [(name, value) for name, value in headers if name.lower() not in _OWN_HEADERS]
