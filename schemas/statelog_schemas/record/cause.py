"""What led to a change."""

from dataclasses import dataclass
from typing import Any

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.masking import Masker
from statelog_schemas.record.model import RecordCause
from statelog_schemas.state import values


@dataclass(frozen=True, slots=True)
class Cause:
    """Such as `Cause("tool_call", "search", id="call_1", input={"q": "fees"})`.

    Records that share an `id` come from one call. `error` says how the call failed.
    """

    kind: str = ""
    name: str = ""
    id: str = ""
    input: Any = None
    error: str | BaseException | None = None


def stored_cause(cause: Cause, masker: Masker) -> RecordCause:
    """The cause as a record holds it: as text, with its secrets masked."""
    if not isinstance(cause, Cause):
        raise InvalidInput(f"A cause must be a statelog.Cause, not {type(cause).__name__}.")
    given = "" if cause.input is None else masker.value(values.encode(cause.input, path=("cause", "input")))
    error = cause.error
    text = f"{type(error).__name__}: {error}" if isinstance(error, BaseException) else str(error or "")
    if text:
        text = masker.text(text).encode(errors="backslashreplace").decode()
    return RecordCause(cause.kind, cause.name or "", "" if cause.id is None else str(cause.id), given, text)
