"""Keeps the notifiers in step with the silences in the store."""

import threading
from contextlib import suppress

from statelog_history.admin import on_call
from statelog_schemas.errors import Unavailable
from statelog_schemas.messages.silences import Silence
from statelog_schemas.times import now_us
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.notify import Dispatcher

CHECK_SECONDS = 1.0


class Silencer:
    """`is_shared` says that other servers may write silences too."""

    def __init__(self, store: Store, dispatcher: Dispatcher, is_shared: bool) -> None:
        self._store, self._dispatcher, self._is_shared = store, dispatcher, is_shared
        self._reading = threading.Lock()
        self._known: list[Silence] = []
        self.refresh()

    def refresh(self) -> None:
        with self._reading:
            self._known = on_call.silences(self._store, now_us())
            self._dispatcher.silence(self._known)

    def poll(self) -> None:
        if self._is_shared:
            with suppress(Unavailable):  # The pipeline reports an outage.
                self.refresh()

    def tick(self) -> None:
        """It asks the store nothing, so that a silence ends on time even while that is away."""
        self._dispatcher.silence(self._known)
