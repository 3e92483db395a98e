"""Everything that a server runs, started in order and stopped in reverse."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from statelog_history.auditor import Auditor
from statelog_schemas.errors import Unavailable
from statelog_schemas.times import now_us
from statelog_server.runtime.background import Background
from statelog_server.runtime.folders import owned_folder
from statelog_server.runtime.pipeline import Pipeline
from statelog_server.runtime.settings import Settings
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.notify import Dispatcher

RETENTION_SECONDS_MAX = 3600.0
TOMBSTONE_SECONDS = 1.0


@dataclass(frozen=True)
class Services:
    settings: Settings
    store: Store
    pipeline: Pipeline
    dispatcher: Dispatcher
    auditor: Auditor
    # New at each start, since any start may follow a restore. Journals then compare what they delivered.
    epoch: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def data(self) -> Path:
        return self.settings.data


@contextmanager
def running_services(settings: Settings, failed: threading.Event) -> Iterator[Services]:
    """`failed` is set if a part stops that the server cannot do without."""
    data = settings.data
    with ExitStack() as stack:
        stack.enter_context(owned_folder(data))
        store = stack.enter_context(closing(settings.store.open(data)))
        store.repair()
        dispatcher = Dispatcher(data / "notify", settings.receivers, settings.console_url)
        dispatcher.start()
        stack.callback(dispatcher.stop)
        pipeline = _start_pipeline(stack, settings, store, dispatcher, failed)
        auditor = Auditor(store, data / "keys", data / "seals")

        chores = stack.enter_context(Background(failed))
        chores.start("erasure", lambda: chores.persist(lambda: auditor.finish_erasures(pipeline.forget)))
        if settings.kafka:
            # Writers are told of erasures. In embedded mode each insert reads the tombstones for that.
            _read_tombstones(store)
            chores.every(TOMBSTONE_SECONDS, "tombstone check", lambda: _read_tombstones(store))
        if settings.seal_every_us:
            chores.every(settings.seal_every_us / 1e6, "seal", auditor.seal)
        if retention_us := settings.retention_us:
            seconds = min(RETENTION_SECONDS_MAX, retention_us / 1e6)
            chores.every(seconds, "retention", lambda: auditor.expire(now_us() - retention_us))
        yield Services(settings, store, pipeline, dispatcher, auditor)


def _read_tombstones(store: Store) -> None:
    with suppress(Unavailable):  # The sink reports an outage.
        store.refresh_tombstones()


def _start_pipeline(
    stack: ExitStack, settings: Settings, store: Store, dispatcher: Dispatcher, failed: threading.Event
) -> Pipeline:
    # Each mode imports its own libraries alone.
    if settings.kafka:
        from statelog_server.runtime.pipeline.kafka import kafka_pipeline

        return stack.enter_context(kafka_pipeline(settings, settings.kafka, store, dispatcher, failed))
    from statelog_server.runtime.pipeline.embedded import embedded_pipeline

    return stack.enter_context(embedded_pipeline(settings, store, dispatcher, failed))
