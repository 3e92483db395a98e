"""Keeps the three copies of the directives in step: in SQLite, in memory and in ClickHouse.

A new directive goes to them in that order. Servers that share a ClickHouse learn of each other's from it.
Whatever one of the two durable copies lacks is filled in from the other, so a restore of either loses none.
"""

import threading
import time
from collections.abc import Collection, Sequence

from statelog_schemas.messages.directives import Directive
from statelog_schemas.times import now_us
from statelog_server.control.directives.book import COLUMNS, DirectiveBook, directive_of, row_of
from statelog_server.control.directives.marks import MarkFeed
from statelog_server.control.directives.standing import StandingDirectives
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import ERASED

# An insert may become visible this long after the time that its rows carry.
OVERLAP_US = 60 * 10**6

_DELETE_REPLACED = """ALTER TABLE directive_log DELETE WHERE id IN %(ids)s AND outcome != 'erased'
    SETTINGS mutations_sync = 2"""


class DirectiveLedger:
    """Thread-safe. `is_shared` says that other servers may give directives too."""

    def __init__(self, book: DirectiveBook, store: Store, is_shared: bool) -> None:
        self.book, self.store, self.is_shared = book, store, is_shared
        self.feed = MarkFeed()
        self.standing = StandingDirectives(self.feed)
        # Held by whoever decides on a change, until it is made. Nobody waits for ClickHouse under it.
        self.lock = threading.RLock()
        # Set when there is something to copy to ClickHouse.
        self.has_news = threading.Event()
        self._pushing, self._pulling = threading.Lock(), threading.Lock()
        self._pulled_at, self._arrived_us = 0.0, 0
        unspent, unstored = book.unspent(), {each.id for each in book.unstored()}
        self.standing.put(each for each in unspent if each.id not in unstored)
        self.standing.put((each for each in unspent if each.id in unstored), is_shared=not is_shared)

    def add(self, directives: Sequence[Directive]) -> None:
        """Give directives, or replace them. They are durable on return, and listeners have been woken."""
        if directives:
            with self.lock:
                self.book.put(directives, is_stored=False)
                self.standing.put(directives, is_shared=not self.is_shared)
            self.has_news.set()

    def push(self) -> None:
        """Copy to ClickHouse what it lacks."""
        with self._pushing:
            if not self.book.unstored():
                return
            # An erasure takes this lock too, so no row slips in behind it.
            with self.store.write_lock:
                due = self.book.unstored()
                erased = self.erased({each.agent_id for each in due}, refresh=True)
                rows = [[*row_of(each).values()] for each in due if each.agent_id not in erased]
                self.store.engine.insert("directive_log", COLUMNS, rows)
                if emptied := [each.id for each in due if each.outcome == "erased"]:
                    self.store.engine.command(_DELETE_REPLACED, {"ids": emptied})
            self.book.note_stored(due)
            self.standing.note_shared(due)

    def pull(self) -> None:
        """Learn all that other servers have stored before this call. Callers that wait share one query."""
        asked_at = time.monotonic()
        with self._pulling:
            if self._pulled_at <= asked_at:
                self._pull(self._arrived_us - OVERLAP_US)

    def reconcile(self) -> None:
        """Compare the two durable copies whole, and drop what another server has erased."""
        self.store.refresh_tombstones()
        if erased := self.erased(self.book.agent_ids()):
            self.erase(self.book.naming(erased))
        with self._pulling:
            own = self.book.outcomes()
            stored = self._pull(0)
        if lacking := [
            key for key, outcome in own.items() if key not in stored or (outcome and not stored[key])
        ]:
            self.book.note_unstored(lacking)
            self.has_news.set()

    def drop_spent(self) -> None:
        with self.lock:
            if spent := self.standing.spent(now_us()):
                self.book.note_spent([each.id for each in spent])
                self.standing.remove(spent)

    def erase(self, directives: Collection[Directive]) -> None:
        """Remove directives from this server. Their rows in ClickHouse go with the agents' other rows."""
        with self.lock:
            self.standing.remove(directives)
            self.feed.forget_changes()
            self.book.erase([each.id for each in directives])

    def empty(self, stubs: Sequence[Directive], *, is_stored: bool) -> None:
        """Put in the place of directives what Directive.erased() has left of them."""
        with self.lock:
            self.standing.remove(self.book.get([each.id for each in stubs]).values())
            self.book.put(stubs, is_stored=is_stored)
            self.erase([])

    def erased(self, agent_ids: Collection[str], *, refresh: bool = False) -> set[str]:
        """Those of the agents that were erased, or that retention has removed whole."""
        found = self.store.first_kept([name for name in agent_ids if name], refresh=refresh)
        return {name for name, first in found.items() if first == ERASED}

    def _pull(self, since_us: int) -> dict[str, str]:
        """Returns the outcome of each directive that has arrived since then."""
        began, engine = time.monotonic(), self.store.engine
        query = f"""SELECT id, max(outcome), toUnixTimestamp64Micro(max(_arrival)) FROM directive_log
            WHERE _arrival >= fromUnixTimestamp64Micro(toInt64({max(0, since_us)})) GROUP BY id"""
        rows = engine.rows(query)
        stored = {key: outcome for key, outcome, _ in rows}
        if news := self._news(stored):
            query = f"SELECT {', '.join(COLUMNS)} FROM directive_log FINAL WHERE id IN %(ids)s"
            found = [*map(directive_of, engine.dicts(query, {"ids": [*news]}))]
            with self.lock:
                news, erased = self._news(stored), self.erased({each.agent_id for each in found})
                self._take([each for each in found if each.id in news and each.agent_id not in erased])
        self._pulled_at = began
        self._arrived_us = max([self._arrived_us, *(arrival_us for *_, arrival_us in rows)])
        return stored

    def _take(self, directives: Sequence[Directive]) -> None:
        if stubs := [each for each in directives if each.outcome == "erased"]:
            self.empty(stubs, is_stored=True)
        directives = [each for each in directives if each.outcome != "erased"]
        self.book.put(directives, is_stored=True)
        # Another server may store an alert's directive long after it was released, and the release dropped.
        ended = self.book.ended_by([each.id for each in directives])
        self.book.note_spent([each.id for each in directives if each.id in ended])
        self.standing.put(each for each in directives if each.id not in ended)

    def _news(self, stored: dict[str, str]) -> set[str]:
        own = self.book.outcomes(stored) if stored else {}
        return {key for key, outcome in stored.items() if key not in own or (outcome and not own[key])}
