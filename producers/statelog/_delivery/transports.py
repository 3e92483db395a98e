"""The two ways to deliver a batch of records.

send() returns once the whole batch is durable. It raises InvalidInput or Conflict if some record in it
will never be taken. After any other error the batch is sent again.
"""

import ctypes
import logging
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from statelog._delivery.journal import JournalRow
from statelog.http import Http
from statelog_schemas.api.ingest import Accepted, PostRecords
from statelog_schemas.errors import InvalidInput, SetupError, Unavailable
from statelog_schemas.record import MUTATION
from statelog_schemas.record.framing import confluent_framed, join_batch
from statelog_schemas.topics import KafkaSettings

_KAFKA_DEFAULTS = {
    # A topic made by accident would have the wrong partitions and size limit.
    "allow.auto.create.topics": False,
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
        self._trouble: list[Any] = []
        self._producer: Any = self._connect()

    def send(self, rows: Sequence[JournalRow], stop: threading.Event) -> None:
        from confluent_kafka import KafkaError, KafkaException

        messages = self._framed(rows)
        producer = self._producer = self._producer or self._connect()
        outcomes: list[Any] = []
        try:
            # What went wrong while nothing was being sent may be over by now.
            producer.poll(0)
            self._trouble.clear()
            for row, message in zip(rows, messages, strict=True):
                producer.produce(
                    self._settings.mutations.name,
                    message,
                    row.agent_id.encode(),
                    on_delivery=lambda error, _: outcomes.append(error),
                )
            while producer.flush(0.1):
                if any(error.code() == KafkaError._ALL_BROKERS_DOWN for error in self._trouble):
                    raise KafkaException(self._trouble[0])
                if stop.is_set():
                    raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            if failure := next((error for error in outcomes if error is not None), None):
                raise KafkaException(failure)
        except KafkaException as caught:
            self.close()
            raise self._explained(caught.args[0]) from None
        except BufferError:
            self.close()
            raise InvalidInput("The records do not fit in the Kafka producer's queue.") from None

    def after_fork(self) -> None:
        # An inherited producer has lost its threads: it sends nothing, and destroying it hangs.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._producer))
        self._producer = None

    def close(self) -> None:
        if self._producer is not None:
            self._producer.purge(blocking=False)
            self._producer = None

    def _connect(self) -> Any:
        from confluent_kafka import KafkaException, Producer

        self._trouble = trouble = []

        def note(error: Any) -> None:
            trouble.append(error)

        config = {**_KAFKA_DEFAULTS, **self._settings.producer_config()}
        try:
            return Producer({**config, "error_cb": note, "logger": logging.getLogger("statelog.kafka")})
        except KafkaException as error:
            raise InvalidInput(f"A Kafka option is wrong: {error.args[0].str()}") from None

    def _explained(self, error: Any) -> Exception:
        if error.name() in ("MSG_SIZE_TOO_LARGE", "RECORD_LIST_TOO_LARGE", "INVALID_RECORD"):
            return InvalidInput(error.str())
        if error.name() in ("UNKNOWN_TOPIC_OR_PART", "_UNKNOWN_TOPIC"):
            topic = self._settings.mutations.name
            return Unavailable(f"Topic {topic} does not exist: `statelog serve --kafka` creates it.")
        return Unavailable(error.str())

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
