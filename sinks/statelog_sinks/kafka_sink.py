"""Copies the mutation and alert topics into the store."""

import logging
import threading
import time
from contextlib import closing
from dataclasses import dataclass, field

from statelog_infra.group_reader import GroupReader, OffsetGone, WholeMessage
from statelog_infra.sender import Sender
from statelog_schemas.backoff import Backoff
from statelog_schemas.errors import SetupError, Unavailable, UnreadableRecord
from statelog_schemas.limits import MIB
from statelog_schemas.messages.alerts import Alert, decode_alert, encode_alert
from statelog_schemas.messages.principals import DIRECT, PrincipalClaim
from statelog_schemas.record import Record, receive_record
from statelog_schemas.teams import team_key_in
from statelog_schemas.times import now_us
from statelog_schemas.topics import KafkaSettings
from statelog_sinks.clickhouse.packing import pack
from statelog_sinks.clickhouse.store import Entry, Store
from statelog_sinks.clickhouse.vouching import vouching_keys

logger = logging.getLogger(__name__)

BATCH_MESSAGES_MAX = 50_000
BATCH_BYTES_MAX = 32 * MIB
# About what a full batch of small records takes, with its rows.
BATCH_OBJECTS = 20 * BATCH_MESSAGES_MAX
# An insert costs about the same for one record as for a thousand, so inserts keep this far apart.
# A record that arrives after a quiet spell is stored at once.
INSERT_SECONDS_MIN = 0.25
RETRY_SECONDS_MAX = 5.0
_POLL_SECONDS = 0.1
_POLL_MESSAGES = 500


@dataclass
class _Batch:
    entries: list[Entry] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    # The records whose headers name a principal.
    claims: list[tuple[Record, PrincipalClaim]] = field(default_factory=list)
    messages: int = 0
    size_bytes: int = 0

    @property
    def full(self) -> bool:
        return self.messages >= BATCH_MESSAGES_MAX or self.size_bytes >= BATCH_BYTES_MAX


class KafkaSink:
    """Any number may share the work. `ready` is true while it is in its group and the store answers."""

    def __init__(self, settings: KafkaSettings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._reader: GroupReader | None = None
        self._outage: str | None = None
        self._batch = _Batch()
        self._keys: list[bytes] = []
        self._stats = dict.fromkeys(("records", "alerts", "unreadable", "retries", "delay_seconds"), 0.0)

    @property
    def ready(self) -> bool:
        return self._reader is not None and self._reader.joined and self._outage is None

    def stats(self) -> dict[str, float]:
        broken = self._reader.broken_total if self._reader else 0
        return self._stats | {"unreadable": self._stats["unreadable"] + broken}

    def run(self, stop: threading.Event) -> None:
        """Return once `stop` is set. Raises SetupError if Kafka has dropped records that were not stored."""
        settings, sender = self._settings, Sender(self._settings)
        topics = settings.mutations, settings.alerts
        reader = self._reader = GroupReader(settings, "sink", topics, stop, strict=True, on_revoke=self._drop)
        due = 0.0
        try:
            with closing(reader):
                while not stop.is_set():
                    self._fill(reader, due)
                    if reader.has_uncommitted:
                        due = time.monotonic() + INSERT_SECONDS_MIN
                        self._flush_until_done(reader, sender, stop)
        except OffsetGone as gone:
            raise SetupError(
                f"Partition {gone.partition} of {gone.topic} no longer holds the sink's next offset: "
                "retention deleted messages before they were stored, or the topic was made anew. To accept "
                "the loss, stop all sinks and run: kafka-consumer-groups.sh "
                f"--bootstrap-server {settings.bootstrap} --group "
                f"{settings.prefix}.sink --topic {gone.topic} --reset-offsets --to-earliest --execute. "
                "`statelog verify` then lists the gaps."
            ) from None

    def _drop(self) -> None:
        """Whoever gets the partitions reads all of the batch again."""
        self._batch = _Batch()

    def _fill(self, reader: GroupReader, due: float) -> None:
        """Wait briefly for a message. Then take all that comes until an insert is due, and all that waits."""
        if not self._read(reader, 1, _POLL_SECONDS):
            return
        while not self._batch.full:
            wait = min(max(0.0, due - time.monotonic()), _POLL_SECONDS)
            if self._read(reader, _POLL_MESSAGES, wait) < _POLL_MESSAGES and not wait:
                return

    def _read(self, reader: GroupReader, count: int, seconds: float) -> int:
        """Add to the batch, and return how many messages and parts Kafka gave."""
        before = reader.taken_total
        self._take(reader.read(count, seconds))
        return reader.taken_total - before

    def _take(self, messages: list[WholeMessage]) -> None:
        batch, mutations = self._batch, self._settings.mutations.name
        batch.messages += len(messages)
        for topic, partition, offset, time_ms, headers, value in messages:
            batch.size_bytes += len(value)
            try:
                if topic == mutations:
                    record, plain_message = receive_record(value)
                    record.principal, record.team = DIRECT, team_key_in(headers)
                    packed = pack(record, plain_message)
                    # Keeping the long texts twice would cost more in page faults than decoding them did.
                    record.ops, record.anchor = [], None
                    batch.entries.append(Entry(record, partition, offset, time_ms * 1000, packed))
                    if headers and (claim := PrincipalClaim.of(headers, value)):
                        batch.claims.append((record, claim))
                else:
                    batch.alerts.append(decode_alert(value))
            except UnreadableRecord:
                # The worker reads the same message, and sends it to the dead-letter topic.
                self._stats["unreadable"] += 1

    def _flush_until_done(self, reader: GroupReader, sender: Sender, stop: threading.Event) -> None:
        backoff = Backoff(2 * _POLL_SECONDS, RETRY_SECONDS_MAX)
        while reader.has_uncommitted and not stop.is_set():
            try:
                self._flush(reader, sender)
            except Unavailable as outage:
                if self._outage is None:
                    logger.warning("The sink is paused. %s", outage)
                    reader.pause(True)
                self._outage = str(outage)
                self._stats["retries"] += 1
                self._read(reader, _POLL_MESSAGES, backoff.after_failure())
        if self._outage is not None:
            self._outage = None
            reader.pause(False)

    def _name_principals(self, batch: _Batch) -> None:
        """A proof that fails may be by a server that has started since the keys were read."""
        are_keys_fresh = False
        for record, claim in batch.claims:
            record.principal = claim.principal(self._keys)
            if claim.proof and not are_keys_fresh and record.principal.startswith(f"{DIRECT}:"):
                self._keys, are_keys_fresh = vouching_keys(self._store.engine), True
                record.principal = claim.principal(self._keys)

    def _flush(self, reader: GroupReader, sender: Sender) -> None:
        # Offsets go last. A crash before them repeats rows and alerts, and the store collapses repeats.
        batch = self._batch
        self._name_principals(batch)
        divergences = self._store.insert(batch.entries) if batch.entries else []
        if batch.alerts or divergences:
            self._store.insert_alerts(batch.alerts + divergences)
        # Notifiers read the topic, not the store.
        sender.send(self._settings.alerts, [(each.id.encode(), encode_alert(each)) for each in divergences])
        reader.commit()
        self._batch = _Batch()
        self._stats["records"] += len(batch.entries)
        self._stats["alerts"] += len(batch.alerts)
        if batch.entries:
            self._stats.update(batch.entries[0].delays(now_us()))
