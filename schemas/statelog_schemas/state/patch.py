"""RFC 6902 patches, for Python values and for logged ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from statelog_schemas.errors import PatchError
from statelog_schemas.state import jsontext, pointer, values
from statelog_schemas.state.diff import diff_ops
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Editor
from statelog_schemas.state.pointer import MISSING, Tokens

Patch = list[dict[str, Any]]


def diff(before: Any, after: Any) -> Patch:
    """Return the RFC 6902 patch that turns `before` into `after`."""
    old = values.encode(before)
    return decode_patch(diff_logged(old, values.encode(after, like=old)))


def apply(document: Any, patch: Sequence[Mapping[str, Any]]) -> Any:
    """Return the document after an RFC 6902 patch, as a new value. Raises PatchError if it does not fit."""
    return values.decode(apply_logged(values.encode(document), patch))


def diff_logged(before: Json, after: Json) -> Patch:
    """The patch between two logged states, with its values in logged form."""
    return [
        {"op": op.op, "path": op.path, **({"value": jsontext.loads(op.new)} if op.new else {})}
        for op in diff_ops(before, after, portable=True)
    ]


def decode_patch(patch: Patch) -> Patch:
    return [{**step, "value": values.decode(step["value"])} if "value" in step else step for step in patch]


def apply_logged(state: Json, patch: Sequence[Mapping[str, Any]]) -> Json:
    """Apply a patch of Python values to a logged state. A PatchError's `index` is the failing step."""
    if not isinstance(patch, list | tuple):
        raise PatchError("A patch is a list of operations.", index=0)
    editor = Editor(state)
    for number, step in enumerate(patch):
        try:
            _apply_step(editor, step)
        except PatchError as error:
            what = f"{step.get('op')!r} at {step.get('path')!r}" if isinstance(step, Mapping) else "unnamed"
            raise PatchError(f"Operation {number} ({what[:240]}) failed. {error}", index=number) from None
    return editor.state


def _apply_step(editor: Editor, step: Mapping[str, Any]) -> None:
    if not isinstance(step, Mapping):
        raise PatchError("It is not an object.")
    name, target = step.get("op"), _tokens(step, "path")
    if name == "remove":
        editor.remove(target)
    elif name in ("move", "copy"):
        source = _tokens(step, "from")
        value = _existing(editor, source)
        if name == "move":
            if source == target:
                return
            if target[: len(source)] == source:
                raise PatchError("A value cannot move into itself.")
            editor.remove(source)
        # Encoding again gives a copy of its own, and checks its depth in the new place.
        _add(editor, target, values.encode(values.decode(value), path=target))
    elif name not in ("add", "replace", "test"):
        raise PatchError("The operations are add, remove, replace, move, copy and test.")
    elif "value" not in step:
        raise PatchError('It needs a "value".')
    else:
        value = values.encode(step["value"], path=target)
        if name == "add":
            _add(editor, target, value)
        elif name == "replace":
            parent, key = editor.locate(target)
            parent[key] = value
        elif not _equal_as_json(_existing(editor, target), value):
            raise PatchError("The document holds another value.")


def _tokens(step: Mapping[str, Any], member: str) -> Tokens:
    if not isinstance(step.get(member), str):
        raise PatchError(f'It needs a string as its "{member}".')
    return pointer.parse(step[member])


def _existing(editor: Editor, tokens: Tokens) -> Json:
    if (value := pointer.lookup(editor.state, tokens)) is MISSING:
        raise PatchError(f"There is no value at {pointer.join(tokens)[:200]!r}.")
    return value


def _add(editor: Editor, tokens: Tokens, value: Json) -> None:
    if tokens[-1:] == ("-",) and type(items := pointer.lookup(editor.state, tokens[:-1])) is list:
        tokens = (*tokens[:-1], str(len(items)))
    editor.insert(tokens, value)


def _equal_as_json(left: Json, right: Json) -> bool:
    """The equality of RFC 6902's test, for which 1 equals 1.0 but not true."""
    if left != right or isinstance(left, bool) != isinstance(right, bool):
        return False
    if type(left) is dict:
        return all(_equal_as_json(item, right[key]) for key, item in left.items())
    return type(left) is not list or all(map(_equal_as_json, left, right))
