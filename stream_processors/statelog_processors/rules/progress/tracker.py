"""Ties together the records that mention one call.

An adapter's calls have a stage and a key, which leave no doubt. A program's plain causes have only an id, and
some model servers give every call the same one. So an id stands for a new call once its last call is
plainly over: that has had its result, and the model has spoken since, or the input or the result is another.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from statelog_processors.core.rule import digest
from statelog_processors.rules.progress.results import parsed, short_digest
from statelog_schemas.record.calls import StoredCall

# Calls made side by side return in any order, so more than the latest are needed.
IDS_MAX = 16
RUNNING_MAX = 256


@dataclass(slots=True)
class KnownCall:
    # Calls are numbered from 1, in the order of their first mention.
    number: int = 0
    # The version of that mention, and a digest of its name and input.
    began: int = -1
    request: str = ""
    # For a plain cause: a digest of its result, and whether it was mentioned without that afterwards.
    result: str = ""
    asked_again: bool = False


class CallNews(NamedTuple):
    call: KnownCall
    is_first: bool
    # This record is the first to say how the call ended.
    is_end: bool


def request_digest(cause: StoredCall) -> str:
    return _request_digest(cause.name, cause.input)


@lru_cache(1)  # Several rules ask about one call in turn.
def _request_digest(name: str, given: str) -> str:
    return short_digest((name, parsed(given)))


@dataclass(slots=True)
class CallTracker:
    count: int = 0
    # By key, the calls that have begun and not ended. By id, the latest plain causes.
    running: dict[str, KnownCall] = field(default_factory=dict)
    ids: dict[str, KnownCall] = field(default_factory=dict)

    @classmethod
    def restored(cls, saved: Any) -> "CallTracker":
        saved = saved or {}
        running, ids = (
            {name: KnownCall(**each) for name, each in saved.get(part, {}).items()}
            for part in ("running", "ids")
        )
        return cls(saved.get("count", 0), running, ids)

    def mention(self, cause: StoredCall, version: int, *, wary: bool = False) -> CallNews:
        """With `wary`, a known id is a new call whenever its input is another, whatever the results."""
        if cause.stage:
            return self._staged(cause, version)
        result = short_digest(cause.error or cause.output) if cause.error or cause.output else ""
        name = _short(f"{cause.kind} {cause.id}" if wary else cause.id)
        known = self.ids.get(name) if cause.id else None
        if known is not None and not _is_another(known, cause, result, version, wary):
            is_end = bool(result and not known.result)
            known.asked_again = bool(known.result and not result)
            known.result = known.result or result
            return CallNews(known, False, is_end)
        known = self._new(cause, version)
        known.result = result
        if cause.id:
            self.ids.pop(name, None)
            self.ids[name] = known
            while len(self.ids) > RUNNING_MAX or (len(self.ids) > IDS_MAX and self._oldest().began < version):
                del self.ids[next(iter(self.ids))]
        return CallNews(known, True, bool(result))

    def new_turn(self, *, wary: bool = False) -> None:
        """The model or the user has spoken, so ids may be used again. With `wary`, even without a result."""
        if self.ids:
            self.ids = {
                name: each
                for name, each in self.ids.items()
                if (each.number == self.count if wary else not each.result)
            }

    def _staged(self, cause: StoredCall, version: int) -> CallNews:
        key = _short(cause.key or cause.id)
        if cause.stage == "ended" and (known := self.running.pop(key, None)):
            return CallNews(known, False, True)
        if cause.stage != "begun":
            return CallNews(self._new(cause, version), True, True)
        if cause.key and key in self.running:
            return CallNews(self.running[key], False, False)
        known = self.running[key] = self._new(cause, version)
        keep_latest(self.running, RUNNING_MAX)
        return CallNews(known, True, False)

    def _new(self, cause: StoredCall, version: int) -> KnownCall:
        self.count += 1
        return KnownCall(self.count, version, request_digest(cause))

    def _oldest(self) -> KnownCall:
        return next(iter(self.ids.values()))


def _is_another(known: KnownCall, cause: StoredCall, result: str, version: int, wary: bool) -> bool:
    may_differ = wary or known.result or known.began == version
    if may_differ and cause.input and request_digest(cause) != known.request:
        return True
    return bool(not wary and result and known.result and (known.asked_again or result != known.result))


def _short(name: str) -> str:
    return name if len(name) <= 40 else digest(name)


def keep_latest(newest_last: dict[str, Any], size: int) -> None:
    while len(newest_last) > size:
        del newest_last[next(iter(newest_last))]
