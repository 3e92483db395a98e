"""Things that alerts are sent to: an HTTP endpoint that records them, and a real Alertmanager."""

import json
import subprocess
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3

from statelog_schemas.messages.alerts import Alert, alert_id
from tests.support.programs import eventually, free_port, require


def make_alert(agent_id="loan-17", rule="TooFast", **fields):
    now_us = time.time_ns() // 1000
    defaults = {
        "id": alert_id(rule, agent_id, 7),
        "kind": "rate",
        "status": "firing",
        "agent_type": "loan",
        "version": 7,
        "summary": "120 changes in 10s.",
        "started_us": now_us,
        "updated_us": now_us,
    }
    return Alert(agent_id=agent_id, rule=rule, **defaults | fields)


@dataclass
class Request:
    path: str
    headers: dict
    body: bytes
    arrived: float
    status: int = 0

    @property
    def json(self):
        return json.loads(self.body)


class Inbox:
    """Records each POST. `answer(request)` gives the status, or the status and headers."""

    def __init__(self, answer=lambda request: 200, port=0):
        self.answer = answer
        self.requests = []
        inbox = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = Request(self.path, headers, body, time.monotonic())
                inbox.requests.append(request)
                answer = inbox.answer(request)
                request.status, headers = answer if isinstance(answer, tuple) else (answer, {})
                self.send_response(request.status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def accepted(self):
        return [request for request in self.requests if 200 <= request.status < 300]

    @property
    def alerts(self):
        """The alerts of the accepted statelog webhooks."""
        return [alert for request in self.accepted for alert in request.json["data"]["alerts"]]


class AlertmanagerServer:
    """Prometheus Alertmanager on loopback. It sends its own notifications to `pager_url`, if given."""

    def __init__(self, folder, pager_url=None):
        self.program = require("prometheus-alertmanager", "alertmanager", install="prometheus-alertmanager")
        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        self.config = {
            "route": {
                "receiver": "pager",
                "group_by": ["alertname"],
                "group_wait": "1s",
                "group_interval": "1s",
            },
            "receivers": [{"name": "pager", "webhook_configs": [{"url": pager_url}] if pager_url else []}],
        }

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "alertmanager.yml").write_text(json.dumps(self.config))
        options = ["--config.file=alertmanager.yml", "--storage.path=data", "--cluster.listen-address="]
        command = [self.program, *options, f"--web.listen-address={self.address}", "--log.level=warn"]
        self.process = subprocess.Popen(command, cwd=self.folder)
        try:
            eventually(lambda: self._get("/-/ready").status == 200, ignoring=(urllib3.exceptions.HTTPError,))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def firing(self):
        return self._get("/api/v2/alerts").json()

    def _get(self, path):
        return urllib3.request("GET", self.url + path, retries=False, timeout=30)
