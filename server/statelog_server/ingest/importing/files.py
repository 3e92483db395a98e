"""The JSON values in a file, each with its place. A file is one document, or JSON Lines, perhaps in gzip.

The one binary format is OTLP's protobuf, whose messages are given as bytes.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO, Any, NamedTuple

from statelog_schemas.errors import InvalidInput, LimitExceeded
from statelog_schemas.limits import MIB

# For a line, and for a document.
VALUE_BYTES_MAX = 128 * MIB
# Real logs shrink far less than this, so a file that unpacks to more is refused before it fills memory.
RATIO_MAX = 500
RATIO_FREE_BYTES = 16 * MIB

_WHOLE_LINE = re.compile(rb"\n(?:[{[].*[]}]\r?$|data:)", re.MULTILINE)
_EVENT_FIELDS = (b"event:", b"id:", b"retry:", b":")
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
    b"SQLite f": "a database",
}


class Item(NamedTuple):
    """`line` is None in a document, whose parts are named by `part`."""

    value: Any
    line: int | None = None
    part: str = ""
    # Why the line is not JSON.
    problem: str = ""

    def place(self, file: str) -> str:
        return file + (f":{self.line}" if self.line else "") + (f": {self.part}" if self.part else "")


class _Counted(io.RawIOBase):
    def __init__(self, source: Any, on_read: Callable[[int], None]) -> None:
        self._source, self._on_read, self.total = source, on_read, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._source.readinto(buffer)
        self.total += size
        self._on_read(size)
        return size


def items(source: IO[bytes], on_read: Callable[[int], None] = lambda _: None) -> Iterator[Item]:
    """Raises InvalidInput where the rest of the file cannot be read."""
    stream = io.BufferedReader(packed := _Counted(source, on_read))

    def check_ratio(_: int) -> None:
        if unpacked.total > max(RATIO_FREE_BYTES, RATIO_MAX * packed.total):
            raise LimitExceeded(
                f"It unpacks to over {RATIO_MAX} times its size. If that is right, unpack it first."
            )

    # The buffer is large, so that a bomb is found before any of its lines is read.
    if stream.peek(2)[:2] == b"\x1f\x8b":
        stream = io.BufferedReader(
            unpacked := _Counted(gzip.GzipFile(fileobj=stream), check_ratio), 2 * RATIO_FREE_BYTES
        )
    try:
        yield from _messages(stream) if _is_protobuf(stream.peek(4096)[:4096]) else _values(stream)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidInput(f"The gzip data is damaged or cut short: {error}") from None


def _is_protobuf(head: bytes) -> bool:
    """A request starts with the byte of a line break, and has the tag 0x12, which JSON text never has."""
    return b"\x12" in head and (head[0] == 0x0A or (head[0] < 8 and head[4:5] == b"\n"))


def _messages(stream: IO[bytes]) -> Iterator[Item]:
    """One request, or several that each follow their length, as the Collector's file exporter writes them."""
    if (prefix := stream.read(4)).startswith(b"\n"):
        yield Item(_within_limit(prefix + stream.read(VALUE_BYTES_MAX)))
        return
    number = 0
    while prefix:
        number, size = number + 1, int.from_bytes(prefix)
        if size > VALUE_BYTES_MAX:
            raise LimitExceeded(f"Message {number} is over the limit of {VALUE_BYTES_MAX // MIB} MiB.")
        if len(body := stream.read(size)) < size or len(prefix) < 4:
            raise InvalidInput(f"Message {number} is cut short.")
        yield Item(body, part=f"message {number}")
        prefix = stream.read(4)


def _values(stream: IO[bytes]) -> Iterator[Item]:
    lines = _lines(stream)
    if (first := next(lines, None)) is None:
        raise InvalidInput("The file is empty.")
    number, text = first
    if kind := next((kind for mark, kind in _ARCHIVES.items() if text.startswith(mark)), ""):
        raise InvalidInput(f"The file is {kind}, which no --format reads. Get its runs out as JSON first.")
    if b"\0" in text[:4]:
        raise InvalidInput("The file is not UTF-8 text. Save it in that encoding.")
    if (item := _parsed(text, number)).problem:
        whole = b"\n" * (number - 1) + text + _within_limit(stream.read(VALUE_BYTES_MAX + 1))
        document = _parsed(whole, None)
        # Where another line holds a whole value, these are lines of which the first is bad.
        if not document.problem or not _WHOLE_LINE.search(whole, number):
            yield document
            return
        yield from (_parsed(text, number) for number, text in _lines(io.BytesIO(whole)))
        return
    second = next(lines, None)
    yield item if second or type(item.value) is not list else item._replace(line=None)
    yield from (_parsed(text, number) for number, text in chain([second] if second else [], lines))


def _lines(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Without blank lines, and without the framing of server-sent events."""
    for number, line in enumerate(iter(lambda: stream.readline(VALUE_BYTES_MAX + 1), b""), 1):
        if len(line) > 2 or line.strip():
            text = _within_limit(line).removeprefix(b"\xef\xbb\xbf").removeprefix(b"data:")
            if text.strip() and not text.startswith(_EVENT_FIELDS):
                yield number, text


def _within_limit(content: bytes) -> bytes:
    if len(content) > VALUE_BYTES_MAX:
        raise LimitExceeded(f"One value may have {VALUE_BYTES_MAX // MIB} MiB. Split it into JSON Lines.")
    return content


def _parsed(text: bytes, line: int | None) -> Item:
    try:
        # The standard library keeps large integers exact, which orjson does not.
        return Item(json.loads(text.decode()), line)
    except json.JSONDecodeError as error:
        return Item(None, line or error.lineno, problem=f"Not JSON, at column {error.colno}: {error.msg}.")
    except UnicodeDecodeError as error:
        line = line or text.count(b"\n", 0, error.start) + 1
        return Item(None, line, problem="Not UTF-8 text. Save the file in that encoding.")
    except (RecursionError, ValueError):
        return Item(None, line, problem="The value is nested too deeply, or holds too long a number.")
