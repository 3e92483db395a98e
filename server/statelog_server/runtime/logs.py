"""Log lines for people or, as JSON, for machines."""

import json
import logging
from datetime import UTC, datetime

from statelog_server.terminal import safe

# These report each step of an ordinary start, rebalance or request.
_CHATTY = ("aiokafka", "clickhouse_connect", "faust", "mode", "urllib3", "uvicorn")


class _Lines(logging.Formatter):
    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self.service = service
        self.as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self.service,
            "logger": record.name,
            "message": record.getMessage(),
        }
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        if self.as_json:
            return json.dumps(entry | trace)
        line = "{time} {level} {service}: {message}".format(**entry)
        return "\n".join(map(safe, [line, *trace.get("exception", "").splitlines()]))


class _WithoutRepeats(logging.Filter):
    """Kafka's clients report a broker that is down many times a second."""

    SECONDS = 30

    def __init__(self) -> None:
        super().__init__()
        self._said: dict[tuple[str, str], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name.startswith("statelog"):
            return True
        key = record.name, record.getMessage()
        if record.created - self._said.get(key, 0) < self.SECONDS:
            return False
        self._said = dict([*self._said.items(), (key, record.created)][-100:])
        return True


def configure_logging(service: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(service, log_format == "json"))
    handler.addFilter(_WithoutRepeats())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _CHATTY:
        logging.getLogger(name).setLevel(logging.WARNING)


def logs_as_json() -> bool:
    return any(getattr(handler.formatter, "as_json", False) for handler in logging.getLogger().handlers)
