"""Hiding what differs between two runs that did the same: ids and times.

docs/investigate/history.md lists the rules.

An id that a run was given, such as the 7 in get_order(id=7), is no incidental. One that it made or was
answered with is.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

ID, TIME = "<id>", "<time>"
DEPTH_MAX = 40

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_TIMES = re.compile(
    rf"""\b(?:
    \d{{4}}-\d\d-\d\d[T\ ]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?                      # ISO 8601, with seconds
    | (?:[A-Z][a-z]{{2}},\ \d\d?\ [A-Z][a-z]{{2}}\ \d{{4}}\ )?{_CLOCK}       # HTTP's dates, and clocks
    | (?<![.,])(?:\d+\.\d+\ ?(?:m?s|seconds)|\d+\ ?ms)\b                     # how long something took
    | PT\d+\.\d+S
    )""",
    re.VERBOSE | re.ASCII,
)
# Only a word with a digit in it can be an id. An account number, which has no small letters, is none.
_WORD = re.compile(r"(?<![\w-])(?=[\w-]{0,100}\d)[\w-]{4,100}(?![\w-])")
# Chinese and Japanese put no space around an id.
_ASCII_WORD = re.compile(_WORD.pattern, re.ASCII)
_RANDOM = re.compile(
    r"""
    (?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})                          # UUIDs
    | (?<![^\W_])(?:
        (?:call|toolu|chatcmpl|msg|resp|req|run|fc|span|trace)[_-][\w-]*\d[\w-]*
        | (?=[0-9]*[a-f])(?=[a-f]*[0-9])[0-9a-f]{8,}                          # hashes
        | 0x[0-9a-f]{6,16}                                                    # addresses in memory
        | (?=\d*[A-Z])[0-7][0-9A-HJKMNP-TV-Z]{25}                             # ULIDs
        | (?!0x)(?=[^\W_]*[a-z])(?=[^\W_]*[A-Z])(?=(?:[A-Za-z]*\d){2})[0-9A-Za-z]{16,64}
    )(?![^\W_])
    """,
    re.VERBOSE,
)
_ID_KEY = re.compile(r"(.*_)?(id|uuid)s?")
_TECHNICAL_ID_KEY = re.compile(
    r"(.*_)?((request|trace|span|correlation|call|use|response|run|invocation|session|thread|conversation"
    r"|checkpoint)_id|idempotency_key|nonce)"
)
_TIME_KEY = re.compile(r"(.*_)?(ts|time|timestamp|at|now|created|updated|date)(_(s|ms|us|ns))?")
_STAMP_KEY = re.compile(r"ts|timestamp|(created|updated|started|finished|ended)_at")
_DURATION_KEY = re.compile(r"(.*_)?(elapsed|latency|took|duration)(_(time|s|ms|us|ns|seconds))?")
# Seconds since 1970, from 2001 to 2096, and the same in smaller units.
_EPOCHS = [(10**9 * unit, 4 * 10**9 * unit) for unit in (1, 10**3, 10**6, 10**9)]


class Incidentals:
    """Those of one run. `own_ids` are those of its agent, calls and messages.

    Give it the calls in order: an id in an output is known in later inputs by where it came from. So two runs
    that each open their first search hit are alike, and one that opens its second is not.
    """

    def __init__(self, own_ids: Iterable[str] = ()) -> None:
        # A bare number or word may as well be something else.
        self._known = {each: ID for each in own_ids if _WORD.fullmatch(each) and not each.isdigit()}

    def without(self, value: Any) -> Any:
        """An input or a state, with a mark in the place of each id and time."""
        return self._hidden(value, "", None, 0)

    def without_in_output(self, value: Any, call_name: str) -> Any:
        return self._hidden(value, "", call_name, 0)

    def _hidden(self, value: Any, key: str, origin: str | None, depth: int) -> Any:
        """`origin` is the value's place in an output, or None if it is in none."""
        if type(value) in (dict, list):
            if depth >= DEPTH_MAX:
                return value
            if type(value) is list:
                return [self._hidden(it, key, _below(origin, at), depth + 1) for at, it in enumerate(value)]
            names = {name: self._in_text(name) for name in value}
            is_distinct = len(set(names.values())) == len(names)
            return {
                names[name] if is_distinct else name: self._hidden(
                    it, name, _below(origin, names[name]), depth + 1
                )
                for name, it in value.items()
            }
        if type(value) not in (str, int, float):
            return value
        return self._mark_for(value, _meaning(key), origin) or (
            self._in_text(value) if type(value) is str else value
        )

    def _mark_for(self, value: str | float, meaning: str, origin: str | None) -> str | None:
        if meaning == "technical id":
            return ID
        if meaning == "id":
            if origin is None:
                return self._known.get(str(value))
            self._known.setdefault(str(value), f"<id from {origin}>")
            return ID
        is_epoch = (
            meaning == "time" and not isinstance(value, str) and any(a <= value < b for a, b in _EPOCHS)
        )
        is_measured = meaning == "duration" and origin is not None
        return TIME if meaning == "stamp" or is_epoch or is_measured else None

    def _in_text(self, text: str) -> str:
        text = _TIMES.sub(TIME, text)
        if not text.isascii():
            text = _WORD.sub(lambda it: it[0] if it[0].isascii() else self._known.get(it[0], it[0]), text)
        return _ASCII_WORD.sub(self._word, text)

    def _word(self, found: re.Match[str]) -> str:
        word = found[0]
        return word if word.isdigit() else self._known.get(word) or _RANDOM.sub(ID, word)


def _below(origin: str | None, step: object) -> str | None:
    return None if origin is None else f"{origin}/{step}"


@lru_cache(4096)
def _meaning_of_short(key: str) -> str:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", key).lower()
    patterns = {
        "technical id": _TECHNICAL_ID_KEY,
        "id": _ID_KEY,
        "stamp": _STAMP_KEY,
        "duration": _DURATION_KEY,
        "time": _TIME_KEY,
    }
    return next((meaning for meaning, pattern in patterns.items() if pattern.fullmatch(name)), "")


def _meaning(key: str) -> str:
    return _meaning_of_short(key) if len(key) <= 100 else ""
