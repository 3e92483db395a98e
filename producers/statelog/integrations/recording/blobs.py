"""Making a state fit the size limit, by logging a digest and a size in the place of long strings."""

import hashlib
from collections.abc import Iterator

from statelog_schemas.limits import STATE_BYTES_MAX
from statelog_schemas.state import jsontext, type_tags
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

# A shorter string is hardly longer than what would stand in its place.
BLOB_LENGTH_MIN = 512
# Room for some more steps, before the next blob has to go.
HEADROOM_BYTES = 256 * 1024
OMITTED = "too large to log"


class Omissions:
    """The blobs that one agent leaves out. The digest and the size are of a string's UTF-8, or of bytes."""

    def __init__(self) -> None:
        self._stand_ins: dict[str, Json] = {}
        self._state: Json = MISSING
        self._fitted: Json = MISSING

    def __bool__(self) -> bool:
        return bool(self._stand_ins)

    def fitted(self, state: Json) -> Json:
        self._state, self._fitted = state, self.without(state, self._state, self._fitted)
        return self._fitted

    def without(self, node: Json, before: Json = MISSING, earlier: Json = MISSING) -> Json:
        """The value without the blobs. What it shares with `before` is taken from that one's result."""
        if node is before:
            return earlier
        if (text := _blob_text(node)) is not None:
            return self._stand_ins.get(text, node)
        if type(node) is dict:
            if type(before) is not dict or _blob_text(before) is not None:
                before = earlier = {}
            return {
                key: self.without(item, before.get(key, MISSING), earlier.get(key, MISSING))
                for key, item in node.items()
            }
        if type(node) is list:
            shared = len(before) if type(before) is list else 0
            return [
                self.without(item, before[place], earlier[place]) if place < shared else self.without(item)
                for place, item in enumerate(node)
            ]
        return node

    def make_room(self, state: Json, logged: Json) -> int:
        """Leave out enough for the state to fit. Returns how many of those `logged` did not lack already.

        Blobs that are new go first, so that the log keeps what it has.
        """
        state, news = self.without(state), 0
        excess = jsontext.size(state) - STATE_BYTES_MAX + HEADROOM_BYTES
        kept = {text for text, _ in _blobs(logged)}
        logged_text = "" if logged is MISSING else jsontext.dumps(logged)
        blobs = sorted(_blobs(state), key=lambda blob: (blob[0] in kept, -len(blob[0])))
        for text, node in blobs:
            if excess <= 0:
                break
            if text not in self._stand_ins:
                self._stand_ins[text] = stand_in = _stand_in(text, node)
                news += stand_in["sha256"] not in logged_text
            excess -= len(text) - jsontext.size(self._stand_ins[text])
        self._state = self._fitted = MISSING
        return news

    def leave_out(self, value: Json, length_min: int) -> int:
        """Leave out each blob of a value that is at least so long. Returns how many."""
        found = {text: node for text, node in _blobs(self.without(value)) if len(text) >= length_min}
        self._stand_ins |= {text: _stand_in(text, node) for text, node in found.items()}
        self._state = self._fitted = MISSING
        return len(found)


def _blob_text(node: Json) -> str | None:
    if type(node) is dict and len(node) == 1:
        node = node.get("$sl:bytes") or node.get("$sl:bytearray")
    return node if type(node) is str and len(node) >= BLOB_LENGTH_MIN else None


def _blobs(node: Json) -> Iterator[tuple[str, Json]]:
    if (text := _blob_text(node)) is not None:
        yield text, node
    elif type(node) is list or (type(node) is dict and type_tags.tag_of(node) not in type_tags.SCALAR_TAGS):
        for item in node.values() if type(node) is dict else node:
            yield from _blobs(item)


def _stand_in(text: str, node: Json) -> dict[str, Json]:
    content = text.encode() if type(node) is str else type_tags.SCALARS[bytes].decode(text)
    return {"omitted": OMITTED, "sha256": hashlib.sha256(content).hexdigest(), "bytes": len(content)}
