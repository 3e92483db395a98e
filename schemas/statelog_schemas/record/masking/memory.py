"""The secrets that were masked lately, so that they can be struck from text that quotes them.

They are held in this process alone, and never written anywhere.
"""

import json
import os
import re
import threading
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

from statelog_schemas.record.masking.marked import REMEMBERED_LENGTH_MIN
from statelog_schemas.record.masking.names import without_scheme
from statelog_schemas.record.masking.stretches import MARKER, Stretch

VALUES_MAX = 128
CHARACTERS_MAX = 16_384
MEMORIES_MAX = 4096

# What stands in for a secret in examples and schemas. Striking these would only garble other text.
_PLACEHOLDER = re.compile(
    r"(?i)password|secret|cookie|apikey|string|example|required|optional|redacted|[*x.]+"
)


class SecretMemory:
    """Thread-safe, since the agents of a family share one."""

    def __init__(self) -> None:
        # Every spelling of every value.
        self.forms: tuple[str, ...] = ()
        # Whether JSON may spell one of them with a backslash.
        self.has_escapes = False
        # How many values it has learned so far.
        self.count = 0
        self._values: dict[str, tuple[str, ...]] = {}

    def learn(self, secret: str) -> None:
        value = without_scheme(secret)
        if not REMEMBERED_LENGTH_MIN <= len(value) <= CHARACTERS_MAX // 2:
            return
        if _PLACEHOLDER.fullmatch(value) or MARKER.search(value) or value.isspace():
            return
        with _LEARNING:
            known = self._values.pop(value, None)
            self._values[value] = known or _spellings(value)
            if known:
                return
            while len(self._values) > VALUES_MAX or sum(map(len, self._values)) > CHARACTERS_MAX:
                del self._values[next(iter(self._values))]
            self.forms = tuple(form for forms in self._values.values() for form in forms)
            self.has_escapes = any("\\" in form for form in self.forms)
            self.count += 1

    def quoted_in(self, text: str) -> Iterator[Stretch]:
        for form in filter(text.__contains__, self.forms):
            # A short word or number counts only where it is not part of a longer one.
            is_common = len(form) < 12 and (form.isalpha() or form.isdigit())
            end = 0
            while (start := text.find(form, end)) >= 0:
                end = start + len(form)
                if not (is_common and _goes_on(text, start, end)):
                    yield Stretch(start, end)

    def begun_at(self, text: str, length_min: int) -> int:
        """Where the text ends in at least so many of a value's first characters, or else its length."""
        earliest = len(text)
        for form in self.forms:
            start = text.find(form[:length_min], max(0, len(text) - len(form)))
            while 0 <= start < earliest and not form.startswith(text[start:]):
                start = text.find(form[:length_min], start + 1)
            earliest = start if 0 <= start < earliest else earliest
        return earliest


class SecretMemories:
    """A memory for each of the agents, families or traces that were active last. Thread-safe."""

    def __init__(self) -> None:
        self._memories: dict[str, SecretMemory] = {}

    def of(self, *owners: str) -> SecretMemory:
        """Several owners share one memory from now on, with all that each had."""
        with _LEARNING:
            known = [self._memories.pop(each) for each in owners if each in self._memories]
            memory = known[0] if known else SecretMemory()
            self._memories |= dict.fromkeys(owners, memory)
            while len(self._memories) > MEMORIES_MAX:
                del self._memories[next(iter(self._memories))]
            others = [value for each in known if each is not memory for value in each._values]
        for value in others:
            memory.learn(value)
        return memory


_LEARNING = threading.Lock()
if hasattr(os, "register_at_fork"):
    # Otherwise a child process could begin with the lock held by a thread that it does not have.
    os.register_at_fork(
        before=_LEARNING.acquire, after_in_parent=_LEARNING.release, after_in_child=_LEARNING.release
    )


def _spellings(value: str) -> tuple[str, ...]:
    """As it is, and as JSON, Python and URLs quote it."""
    raw = value.encode(errors="replace")
    quoted = (json.dumps(value), json.dumps(value, ensure_ascii=False), repr(value), repr(raw)[1:])
    return tuple(dict.fromkeys((value, *(each[1:-1] for each in quoted), quote(raw, ""), quote_plus(raw))))


def _goes_on(text: str, start: int, end: int) -> bool:
    before = "" if text[max(0, start - 2) : start] in ("\\n", "\\t") else text[max(0, start - 1) : start]
    return any(each.isascii() and each.isalnum() for each in (before, text[end : end + 1]))
