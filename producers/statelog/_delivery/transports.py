"""The two ways to deliver a batch of records.

send() returns once the whole batch is durable. It raises InvalidInput or Conflict if some record in it
will never be taken. After any other error the batch is sent again.
"""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from statelog._delivery.journal import JournalRow
from statelog.http import Http
from statelog_schemas.api.ingest import Accepted, PostRecords
from statelog_schemas.errors import InvalidInput, SetupError, StatelogError, Unavailable
from statelog_schemas.record import MUTATION
from statelog_schemas.record.framing import confluent_framed, join_batch
from statelog_schemas.topics import KafkaSettings

if TYPE_CHECKING:
    from statelog_infra.sender import Sender

_KAFKA_DEFAULTS = {
    "message.timeout.ms": 60_000,
    "topic.metadata.propagation.max.ms": 2_000,
    "reconnect.backoff.max.ms": 1_000,
    "log_level": 0,
}


class Transport(Protocol):
    address: str
    # Whether send() returns the server's answer. Kafka only acknowledges.
    answers: bool

    def send(self, rows: Sequence[JournalRow], stop: threading.Event) -> Accepted | None: ...

    def after_fork(self) -> None: ...

    def close(self) -> None: ...


class HttpTransport:
    answers = True

    def __init__(self, url: str, token: str | None) -> None:
        self.address, self._token = url, token
        self._http = Http(url, token)

    def send(self, rows: Sequence[JournalRow], stop: threading.Event) -> Accepted:
        return self._http.ask(PostRecords(body=join_batch(row.message for row in rows)))

    def after_fork(self) -> None:
        self._http = Http(self.address, self._token)

    def close(self) -> None:
        self._http.close()


class KafkaTransport:
    answers = False

    def __init__(self, settings: KafkaSettings, registry: str | Mapping[str, Any] | None) -> None:
        self.address = f"Kafka at {settings.bootstrap}"
        self._settings = settings
        self._registry = None if registry is None else _registry_client(registry)
        self._schema_id: int | None = None
        self._sender: Sender | None = self._connect()

    def send(self, rows: Sequence[JournalRow], stop: threading.Event) -> None:
        messages = zip((row.agent_id.encode() for row in rows), self._framed(rows), strict=True)
        sender = self._sender = self._sender or self._connect()
        try:
            sender.send(self._settings.mutations, messages, stop)
        except StatelogError:
            self.close()
            raise

    def after_fork(self) -> None:
        # An inherited producer has lost its threads: it sends nothing, and destroying it hangs.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._sender))
        self._sender = None

    def close(self) -> None:
        if self._sender is not None:
            self._sender.close()
            self._sender = None

    def _connect(self) -> "Sender":
        try:
            from statelog_infra.sender import Sender
        except ImportError as error:
            raise SetupError(f"Sending to Kafka needs confluent-kafka ({error}). Or give a url.") from None
        return Sender(self._settings, _KAFKA_DEFAULTS, patient=False)

    def _framed(self, rows: Sequence[JournalRow]) -> list[bytes]:
        if self._registry is None:
            return [row.message for row in rows]
        if self._schema_id is None:
            from confluent_kafka.schema_registry import Schema

            subject = f"{self._settings.mutations.name}-value"
            try:
                self._schema_id = self._registry.register_schema(subject, Schema(MUTATION.text, "AVRO"))
            except Exception as error:  # The client passes on the errors of its HTTP library.
                raise Unavailable(f"The schema registry did not take the schema: {error}") from None
        return [confluent_framed(MUTATION.upgraded(row.message), self._schema_id) for row in rows]


def _registry_client(registry: str | Mapping[str, Any]) -> Any:
    try:
        from confluent_kafka.schema_registry import SchemaRegistryClient
    except ImportError:
        raise SetupError('A schema registry needs the registry extra: pip install ".[registry]"') from None
    config = {"url": registry} if isinstance(registry, str) else dict(registry)
    try:
        return SchemaRegistryClient({"max.retries": 0, **config})
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"A schema registry setting is wrong: {error}") from None
