"""Sends messages to Kafka and waits until it holds them. What is too large for its topic goes in parts."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException, Message

from statelog_infra.admin import KafkaAdmin, own_limit
from statelog_infra.clients import Config, ConnectionErrors, new_producer
from statelog_schemas.errors import InvalidInput, LimitExceeded, SetupError, Unavailable
from statelog_schemas.limits import TOPIC_LIMIT_BYTES_MIN
from statelog_schemas.messages.parts import LIFETIME_MS_MAX, encode_part, room, split
from statelog_schemas.messages.principals import Headers
from statelog_schemas.topics import KafkaSettings, Topic

LIMIT_TRUSTED_SECONDS = 300.0
_POLL_SECONDS, _TURN_SECONDS = 0.05, 0.002
_DEFAULTS = {
    # A topic made by accident would have the wrong partitions and settings.
    "allow.auto.create.topics": False,
    "message.timeout.ms": 30_000,
}

# A key and a value, and perhaps headers. Each part of a large message has them all.
Outgoing = tuple[bytes, bytes] | tuple[bytes, bytes, Headers]
_Whole = tuple[bytes, bytes, Headers]


class Sender:
    """For topics that are not compacted. Any number of threads may send at once.

    Unless it is `patient`, a send fails as soon as no broker answers, and not only at its timeout.
    """

    def __init__(self, settings: KafkaSettings, defaults: Config | None = None, patient: bool = True) -> None:
        self._settings, self._patient, self._errors = settings, patient, ConnectionErrors()
        config = {**_DEFAULTS, **(defaults or {}), "error_cb": self._errors}
        self._producer = new_producer(settings, config)
        self._own_limit = own_limit(settings)
        timeout_ms = int(settings.options.get("message.timeout.ms", config["message.timeout.ms"]))
        self._lifetime_ms = min(2 * timeout_ms, LIFETIME_MS_MAX) or LIFETIME_MS_MAX
        # By topic: its limit, and until when we go by that.
        self._limits: dict[str, tuple[int, float]] = {}
        self._polling = threading.Lock()

    def send(self, topic: Topic, messages: Iterable[Outgoing], stop: threading.Event | None = None) -> None:
        """Raises InvalidInput for a message that Kafka will never take, and Unavailable otherwise.

        Some of the messages may have been taken then.
        """
        small: list[_Whole] = []
        for message in messages:
            key, value, headers = message if len(message) == 3 else (*message, ())
            if len(value) <= room(TOPIC_LIMIT_BYTES_MIN, key):
                small.append((key, value, headers))
                continue
            # A large message may be refused, and nothing must overtake its second try.
            self._deliver(topic, small, stop)
            small = []
            self._send_large(topic, (key, value, headers), stop)
        self._deliver(topic, small, stop)

    def close(self) -> None:
        """Drop what is not delivered yet."""
        self._producer.purge(blocking=False)

    def _send_large(self, topic: Topic, message: _Whole, stop: threading.Event | None) -> None:
        key, value, headers = message
        if len(value) <= room(self._limit(topic), key):
            with suppress(LimitExceeded):
                self._deliver(topic, [message], stop)
                return
            self._limits[topic.name] = TOPIC_LIMIT_BYTES_MIN, time.monotonic() + LIMIT_TRUSTED_SECONDS
        parts = [(key, encode_part(part), headers) for part in split(value, key, self._lifetime_ms)]
        times_ms = self._deliver(topic, parts, stop)
        if max(times_ms) - min(times_ms) > self._lifetime_ms:
            raise Unavailable("The parts of a large message reached Kafka too far apart to be joined.")

    def _limit(self, topic: Topic) -> int:
        """Where the topic does not tell, we try a whole message, and learn from its refusal."""
        limit, trusted_until = self._limits.get(topic.name, (self._own_limit, 0.0))
        if time.monotonic() > trusted_until:
            with suppress(SetupError):
                limit = KafkaAdmin(self._settings).message_limit(topic, unknown=limit)
            self._limits[topic.name] = limit, time.monotonic() + LIMIT_TRUSTED_SECONDS
        return limit

    def _deliver(self, topic: Topic, messages: list[_Whole], stop: threading.Event | None) -> list[int]:
        """Returns the time at which each reached the log."""
        if not messages:
            return []
        times_ms: list[int] = []
        failures: list[KafkaError] = []
        done = threading.Event()

        def delivered(error: KafkaError | None, message: Message) -> None:
            if error:
                failures.append(error)
            times_ms.append(message.timestamp()[1])
            if len(times_ms) == len(messages):
                done.set()

        try:
            # What went wrong while nothing was being sent may be over by now.
            self._poll(0, done)
            self._errors.all_down = False
            for key, value, headers in messages:
                self._producer.produce(topic.name, value, key, on_delivery=delivered, headers=[*headers])
            self._await(done, stop)
        except KafkaException as caught:
            failures.append(caught.args[0])
        except BufferError:
            raise Unavailable("The Kafka producer's queue is full.") from None
        if failures:
            raise self._explained(topic, failures[0])
        self._errors.clear()
        return times_ms

    def _await(self, done: threading.Event, stop: threading.Event | None) -> None:
        while not done.is_set():
            gives_up = not self._patient and (self._errors.all_down or self._errors.refusal)
            if gives_up or (stop and stop.is_set()):
                raise Unavailable(self._errors.reason or "Kafka does not answer.")
            if not self._poll(_POLL_SECONDS, done):
                done.wait(_TURN_SECONDS)

    def _poll(self, seconds: float, done: threading.Event) -> bool:
        """Callbacks run inside poll(). One thread polls at a time, so that none sleeps through its own."""
        if not self._polling.acquire(blocking=False):
            return False
        try:
            self._producer.poll(0 if done.is_set() else seconds)
        finally:
            self._polling.release()
        return True

    def _explained(self, topic: Topic, error: KafkaError) -> Exception:
        if error.name() in ("MSG_SIZE_TOO_LARGE", "RECORD_LIST_TOO_LARGE"):
            return LimitExceeded(f"{error.str()}. {topic.name} must take {TOPIC_LIMIT_BYTES_MIN:,} bytes.")
        if error.name() == "INVALID_RECORD":
            return InvalidInput(error.str())
        if error.name() in ("UNKNOWN_TOPIC_OR_PART", "_UNKNOWN_TOPIC"):
            return Unavailable(f"Topic {topic.name} does not exist: `statelog serve --kafka` creates it.")
        if error.name() == "TOPIC_AUTHORIZATION_FAILED":
            return Unavailable(f"Kafka's ACLs do not let this principal write to {topic.name}.")
        return Unavailable(f"Kafka did not take the messages ({self._errors.reason or error.str()}).")
