"""Keeps a Log's guards up to date, so that a guard itself never has to ask.

One thread follows the marks of all directives over one connection. A second asks for a ruling on each agent
whose marks have changed. Both start with the first guard, so a program without one pays nothing.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from statelog._delivery.delivery import Delivery
from statelog.http import Http
from statelog_schemas.api.guarding import (
    SUBJECTS_MAX,
    AskRulings,
    MarksAnswer,
    MarkState,
    WatchMarks,
    mark_of,
)
from statelog_schemas.backoff import Backoff
from statelog_schemas.errors import Unavailable
from statelog_schemas.messages.rulings import Ruling, Subject, targets_of

POLL_SECONDS = 10.0
ANSWER_SECONDS = 5.0
RETRY_SECONDS_MIN, RETRY_SECONDS_MAX = 0.05, 1.0
# After a refusal, such as by a server that is too old to know directives.
REFUSED_SECONDS = 10.0

FREE: Ruling = {"action": "go", "directive": None, "rollback": None, "if_refused": None}

logger = logging.getLogger("statelog")


class Standing:
    """What is known of the directives on one agent. Only its Listener changes it, under that one's lock."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.ruling = subject, FREE
        self.mark_names = [mark_of(*target) for target in targets_of(subject)]
        self.marks: list[MarkState] = []
        # `ruling` is up to date if these two are equal.
        self.changes = self.answered = 0
        self.is_unanswered = False
        # Called, on any thread, when any of this or the Listener's connection has changed.
        self.wakers: set[Callable[[], object]] = set()


class Listener:
    """One for each Log. Without a server's address it knows of no directive."""

    def __init__(self, delivery: Delivery) -> None:
        self.delivery, self._url = delivery, delivery.options.url
        self._standings: WeakSet[Standing] = WeakSet()
        self._marks: dict[str, MarkState] = {}
        self._cursor = ""
        self._stop = threading.Event()
        self._reset()

    def _reset(self) -> None:
        self.lock, self._asking = threading.RLock(), threading.Event()
        self._http: Http | None = None
        # Why the server cannot be heard, or "".
        self.error = "" if self._url else "The Log has no server's URL to ask."
        # Until this time of day the marks are either current, or known not to be had. A process that was
        # frozen for longer, as in a serverless host, waits for news before it trusts them.
        self.settled_until = 0.0 if self._url else math.inf

    @property
    def is_closed(self) -> bool:
        return self._stop.is_set()

    def follow(self, subject: Subject) -> Standing:
        """It is kept up to date for as long as the caller holds it."""
        standing = Standing(subject)
        with self.lock:
            self._standings.add(standing)
            self._compare(standing)
        self.connection()
        return standing

    def connection(self) -> Http | None:
        """Starts the threads, if they are not running."""
        with self.lock:
            if self._http is None and self._url and not self.is_closed:
                self._http = Http(self._url, self.delivery.options.token)
                for job in (self._watch, self._ask):
                    threading.Thread(
                        target=job, args=[self._http], name="statelog-guard", daemon=True
                    ).start()
            return self._http

    def ask_again(self, standing: Standing) -> None:
        with self.lock:
            standing.changes += 1
            standing.is_unanswered = False
        self._asking.set()

    def give_up(self, standing: Standing) -> None:
        """A guard has waited long enough for an answer. Those after it need not wait again."""
        with self.lock:
            standing.is_unanswered = True
            if time.time() >= self.settled_until:
                self._failed(Unavailable(f"The statelog server at {self._url} has not answered in time."))

    @contextmanager
    def waking(self, standing: Standing, waker: Callable[[], object]) -> Iterator[None]:
        with self.lock:
            standing.wakers.add(waker)
        try:
            yield
        finally:
            with self.lock:
                standing.wakers.discard(waker)

    def wake(self, standing: Standing) -> None:
        with self.lock:
            for waker in standing.wakers:
                waker()

    def after_fork(self) -> None:
        self._reset()
        self._asking.set()
        for standing in self._standings:
            standing.wakers = set()

    def close(self) -> None:
        """A request that is under way ends by itself, and its thread with it."""
        with self.lock:
            self._stop.set()
            self._asking.set()
            self.settled_until = math.inf
            self._wake_all()

    def _watch(self, http: Http) -> None:
        backoff, wait_seconds = Backoff(RETRY_SECONDS_MIN, RETRY_SECONDS_MAX), 0.0
        while not self.is_closed:
            began = time.time()
            try:
                request = WatchMarks(cursor=self._cursor, wait_seconds=wait_seconds)
                answer = http.ask(request, timeout=wait_seconds + ANSWER_SECONDS)
                # The answer may have lain in the socket while the process was frozen.
                is_old = time.time() > began + wait_seconds + ANSWER_SECONDS
                self._take(answer, is_old)
                wait_seconds = 0.0 if is_old else POLL_SECONDS
                backoff.reset()
            except Exception as error:
                # A long poll may only have been cut by a proxy, so the next request decides.
                if not wait_seconds:
                    self._failed(error)
                    self._stop.wait(
                        backoff.after_failure() if isinstance(error, Unavailable) else REFUSED_SECONDS
                    )
                wait_seconds = 0.0
        http.close()

    def _take(self, answer: MarksAnswer, is_old: bool) -> None:
        with self.lock:
            if answer["whole"]:
                self._marks = {}
            for name, mark in answer["marks"].items():
                if mark is None:
                    self._marks.pop(name, None)
                else:
                    self._marks[name] = mark
            self._cursor = answer["cursor"]
            if answer["whole"] or answer["marks"]:
                for standing in self._standings:
                    self._compare(standing)
            if is_old or self.is_closed:
                return
            is_news = bool(self.error) or time.time() >= self.settled_until
            self.error, self.settled_until = "", time.time() + POLL_SECONDS + 2 * ANSWER_SECONDS
            if is_news:
                self._wake_all()

    def _compare(self, standing: Standing) -> None:
        marks = [self._marks[name] for name in standing.mark_names if name in self._marks]
        if marks != standing.marks:
            standing.marks = marks
            self.ask_again(standing)

    def _failed(self, error: Exception) -> None:
        with self.lock:
            if self.error or self.is_closed:
                return
            self.error, self.settled_until = str(error), math.inf
            self._wake_all()
        # Where records go to the same server, the shipper warns of an outage.
        is_known = isinstance(error, Unavailable) and not self.delivery.goes_to_kafka
        level = logging.INFO if is_known else logging.WARNING
        logger.log(level, "Directives do not reach this program's agents. %s", error)

    def _ask(self, http: Http) -> None:
        backoff = Backoff(RETRY_SECONDS_MIN, RETRY_SECONDS_MAX)
        while self._asking.wait() and not self.is_closed:
            self._asking.clear()
            if self._ask_once(http):
                backoff.reset()
            else:
                self._stop.wait(backoff.after_failure())
                self._asking.set()

    def _ask_once(self, http: Http) -> bool:
        with self.lock:
            due = [(each, each.changes) for each in self._standings if each.answered != each.changes]
        for first in range(0, len(due), SUBJECTS_MAX):
            some = due[first : first + SUBJECTS_MAX]
            try:
                request = AskRulings(agents=[standing.subject for standing, _ in some])
                rulings = http.ask(request, timeout=ANSWER_SECONDS)["rulings"]
            except Exception as error:
                logger.debug("The server gave no rulings. %s", error)
                with self.lock:
                    for standing, _ in due[first:]:
                        standing.is_unanswered = True
                        self.wake(standing)
                return False
            with self.lock:
                for (standing, changes), ruling in zip(some, rulings, strict=False):
                    standing.ruling, standing.answered, standing.is_unanswered = ruling, changes, False
                    self.wake(standing)
        return True

    def _wake_all(self) -> None:
        with self.lock:
            for standing in self._standings:
                self.wake(standing)
