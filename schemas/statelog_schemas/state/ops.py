"""The operations of a delta: applying them to a logged state, and inverting them."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import orjson

from statelog_schemas.errors import InvalidInput, PatchError
from statelog_schemas.limits import LOGGED_DEPTH_MAX
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

OpName = Literal["add", "remove", "replace", "append", "trim"]

_INVERSE: dict[OpName, OpName] = {
    "add": "remove",
    "remove": "add",
    "replace": "replace",
    "append": "trim",
    "trim": "append",
}


class Op(NamedTuple):
    """`old` and `new` are JSON text, or "" where there is none.

    An append holds only the added text, in `new`. A trim, its inverse, holds the cut text in `old`.
    """

    op: OpName
    path: str
    old: str
    new: str


def invert(ops: Sequence[Op]) -> list[Op]:
    return [Op(_INVERSE[op.op], op.path, op.new, op.old) for op in reversed(ops)]


def apply_ops(state: Json, ops: Iterable[Op]) -> Json:
    """Return the state after the ops. The given one is untouched, and shares what did not change.

    Raises PatchError unless each op finds the old value that it names.
    """
    editor = Editor(state)
    for op in ops:
        editor.apply(op)
    return editor.state


def parse_value(text: str, depth: int = 0) -> Json:
    """Read a logged value that will lie `depth` levels down, refusing what could not be written again."""
    value = jsontext.loads(text)
    room = LOGGED_DEPTH_MAX - depth
    if len(text) > 2 * room and jsontext.nests_deeper(value, room):
        raise InvalidInput("The value is nested too deeply.")
    return value


class Editor:
    """Changes a logged state by copying each container on a changed path, once.

    Keep one for a long replay, and the whole of it costs the size of its changes. Its `state` goes
    on changing in place until the last edit, and is undefined after an error. Without
    `check`, an op need not find the old value that it names.
    """

    __slots__ = ("_check", "_copies", "_root")

    def __init__(self, state: Json, *, check: bool = True) -> None:
        self._check = check
        self._root = [state]
        # Holding the copies keeps their ids from being given to other objects.
        self._copies: dict[int, Any] = {}

    @property
    def state(self) -> Json:
        return self._root[0]

    def apply(self, op: Op) -> None:
        name, path, old, new = op
        try:
            tokens = pointer.parse(path)
            if name == "replace" and self._replaced_scalar(tokens, old, new):
                return
            if bool(old) != (name not in ("add", "append")) or bool(new) != (name not in ("remove", "trim")):
                raise InvalidInput("It lacks an old or new value, or has one too many.")
            value = parse_value(new, len(tokens)) if new else None
            if name == "add":
                if self.insert(tokens, value) is not MISSING:
                    raise InvalidInput("There is a value already.")
                return
            parent, key = self.locate(tokens)
            if name in ("append", "trim"):
                parent[key] = _edit_text(name, parent[key], value if new else jsontext.loads(old))
            elif self._check and not jsontext.same(parent[key], parse_value(old)):
                raise InvalidInput("The state holds another old value.")
            elif name == "replace":
                parent[key] = value
            else:
                self.remove(tokens)
        except InvalidInput as error:
            raise PatchError(f"The {name} at {path[:200]!r} does not fit. {error}", path=path) from None

    def _replaced_scalar(self, tokens: Sequence[str], old: str, new: str) -> bool:
        """The commonest op, in a few steps. False leaves it, and any error, to the general way."""
        if not tokens or not new or new[0] in "[{ \t\r\n":
            return False
        parent = self._root[0]
        if len(tokens) > 1 or id(parent) not in self._copies:
            parent = self._container(tokens[:-1])
        key = tokens[-1]
        if type(parent) is not dict or key not in parent or orjson.dumps(parent[key]).decode() != old:
            return False
        parent[key] = jsontext.loads(new)
        return True

    def insert(self, tokens: Sequence[str], value: Json) -> Json:
        """Add to a list or set a key. Returns the value that was overwritten, or MISSING."""
        if not tokens:
            overwritten, self._root[0] = self._root[0], value
            return overwritten
        parent = self._container(tokens[:-1])
        if type(parent) is dict:
            overwritten = parent.get(tokens[-1], MISSING)
            parent[tokens[-1]] = value
            return overwritten
        position = pointer.index(tokens[-1])
        if position is None or position > len(parent):
            raise PatchError(f"A list of {len(parent)} has no place {tokens[-1][:40]!r}.")
        parent.insert(position, value)
        return MISSING

    def put(self, tokens: Sequence[str], value: Json) -> None:
        """Make the path hold the value, or nothing if that is MISSING."""
        if pointer.lookup(self.state, tokens) is MISSING:
            if value is not MISSING:
                self.insert(tokens, value)
        elif value is MISSING:
            self.remove(tokens)
        else:
            parent, key = self.locate(tokens)
            parent[key] = value

    def remove(self, tokens: Sequence[str]) -> Json:
        if not tokens:
            raise PatchError("The whole state cannot be removed.")
        parent, key = self.locate(tokens)
        return parent.pop(key)

    def locate(self, tokens: Sequence[str]) -> tuple[Any, Any]:
        """The container of an existing value, safe to change, and the value's key in it."""
        if not tokens:
            return self._root, 0
        parent = self._container(tokens[:-1])
        return parent, _key(parent, tokens[-1])

    def _container(self, tokens: Sequence[str]) -> Any:
        node = self._copy(self._root, 0)
        for token in tokens:
            node = self._copy(node, _key(node, token))
        return node

    def _copy(self, parent: Any, key: Any) -> Any:
        child = parent[key]
        if id(child) not in self._copies:
            if type(child) is not dict and type(child) is not list:
                raise PatchError("The path leads into a value that is neither an object nor a list.")
            child = parent[key] = child.copy()
            self._copies[id(child)] = child
        return child


def _key(container: Any, token: str) -> str | int:
    if type(container) is dict:
        if token in container:
            return token
    elif (position := pointer.index(token)) is not None and position < len(container):
        return position
    raise PatchError(f"There is no {token[:40]!r}.")


def _edit_text(name: OpName, text: Json, suffix: Json) -> str:
    if type(text) is not str or type(suffix) is not str:
        raise InvalidInput("It applies to strings only.")
    if name == "append":
        return text + suffix
    if not text.endswith(suffix):
        raise InvalidInput("The string has another ending.")
    return text.removesuffix(suffix)
