"""JSON Pointers (RFC 6901), and patterns in which `*` stands for any one key or index."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Final

from statelog_schemas.errors import PatchError

Tokens = tuple[str, ...]

# What lookup() gives for a path that is absent, which is not the same as null.
MISSING: Final[Any] = object()

_BAD_ESCAPE = re.compile(r"~(?![01])")
_INDEX = re.compile(r"0|[1-9][0-9]{0,17}")
_CACHED_LENGTH_MAX = 256


def escape(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def join(tokens: Iterable[str | int]) -> str:
    return "".join(f"/{escape(str(token))}" for token in tokens)


def parse(path: str) -> Tokens:
    return _parse_cached(path) if len(path) <= _CACHED_LENGTH_MAX else _parse(path)


def _parse(path: str) -> Tokens:
    if path and not path.startswith("/"):
        raise PatchError(f"The path {path[:200]!r} must start with a slash, as in '/risk'.", path=path)
    tokens = path.split("/")[1:]
    if "~" not in path:
        return tuple(tokens)
    if _BAD_ESCAPE.search(path):
        raise PatchError(f"In the path {path[:200]!r}, write ~ as ~0 and / as ~1.", path=path)
    return tuple(token.replace("~1", "/").replace("~0", "~") for token in tokens)


_parse_cached = lru_cache(maxsize=4096)(_parse)


def index(token: str) -> int | None:
    """The list index that a token spells, if it spells one."""
    return int(token) if _INDEX.fullmatch(token) else None


def lookup(document: Any, tokens: Iterable[str]) -> Any:
    """The value at a path, or MISSING."""
    for token in tokens:
        if type(document) is dict:
            document = document.get(token, MISSING)
        elif type(document) is list and (position := index(token)) is not None and position < len(document):
            document = document[position]
        else:
            return MISSING
    return document


def overlaps(pattern: Sequence[str], tokens: Sequence[str]) -> bool:
    """Whether the path is one that the pattern names, or lies above or below one."""
    return all(want in ("*", token) for want, token in zip(pattern, tokens, strict=False))


def expand(document: Any, pattern: Sequence[str], prefix: Tokens = ()) -> Iterator[tuple[Tokens, Any]]:
    """Every path in the document that the pattern names, with its value."""
    if not pattern:
        yield prefix, document
    elif pattern[0] != "*":
        if (child := lookup(document, pattern[:1])) is not MISSING:
            yield from expand(child, pattern[1:], (*prefix, pattern[0]))
    elif type(document) in (dict, list):
        for key, child in document.items() if type(document) is dict else enumerate(document):
            yield from expand(child, pattern[1:], (*prefix, str(key)))
