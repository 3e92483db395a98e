"""What led to a change, as a program gives it. calls.py says how a record holds it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, Literal

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.masking import Masker
from statelog_schemas.record.model import RecordCause
from statelog_schemas.state import values

TOKEN_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
AMOUNTS = ("cost_usd", "seconds")
_FIGURES = (*TOKEN_COUNTS, *AMOUNTS)
# Far above any real figure, and low enough that no sum in SQL overflows.
USAGE_MAX = 10**12


@dataclass(frozen=True, slots=True)
class Usage:
    """What one call used. None means unknown, and a cost that is left out is worked out from the tokens."""

    # All tokens of the prompt, cached ones included.
    input_tokens: int | None = None
    # All tokens of the answer, reasoning included.
    output_tokens: int | None = None
    cost_usd: float | None = None
    seconds: float | None = None
    # The parts of `input_tokens` that were read from the provider's cache, and written to it.
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    # Who served the model, such as "openai" or "aws". It helps to find the price.
    provider: str = ""

    def __post_init__(self) -> None:
        for name in _FIGURES:
            if (given := getattr(self, name)) is None:
                continue
            if (number := _number(name, given)) is None:
                what = "a whole number" if name in TOKEN_COUNTS else "a number"
                raise InvalidInput(f"A usage's {name} is {what} from 0 to {USAGE_MAX:,}, not {given!r}.")
            if number is not given:
                object.__setattr__(self, name, number)
        if not isinstance(self.provider, str):
            raise InvalidInput(f"A usage's provider is a string, not {type(self.provider).__name__}.")

    @classmethod
    def reported(cls, /, provider: object = "", **figures: object) -> "Usage":
        """From figures that someone else has reported. One that makes no sense counts as unknown."""
        known: dict[str, Any] = {
            name: _number(name, given) for name, given in figures.items() if name in _FIGURES
        }
        return cls(**known, provider=provider if isinstance(provider, str) else "")

    def known(self) -> dict[str, Any]:
        """The fields that have a value."""
        found = {name: getattr(self, name) for name in self.__slots__}
        return {name: value for name, value in found.items() if value is not None and value != ""}


def _number(name: str, given: Any) -> int | float | None:
    if type(given) is not int and type(given) is not float:  # Asking the abstract types is slow.
        is_whole, is_number = isinstance(given, Integral), isinstance(given, Real | Decimal)
        if type(given) is bool or not is_number or not (is_whole or math.isfinite(given)):
            return None
    if not 0 <= given <= USAGE_MAX:
        return None
    return float(given) if name in AMOUNTS else int(given) if given == int(given) else None


@dataclass(frozen=True, slots=True)
class Cause:
    """Such as `Cause("tool_call", "search", id="call_1", input={"q": "fees"}, output=["Fees are 2%."])`.

    Records that share an `id` come from one call. `error` says how the call failed.
    """

    kind: str = ""
    name: str = ""
    id: str = ""
    input: Any = None
    error: str | BaseException | None = None
    output: Any = None
    usage: Usage | None = None


# What a record says of a call. "begun": it has started, and a later record will have it as "ended".
# "whole": it has started and ended. "echo": it led to this change, and is counted on another record.
CallStage = Literal["begun", "ended", "whole", "echo"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Call(Cause):
    """A cause from an adapter, which knows more than a program usually does.

    Its `id` may repeat, since some model servers give every call the same one. `key` ties an "ended" to its
    "begun" instead, and must be unique within the agent.
    """

    stage: CallStage = "whole"
    key: str = ""


# One cause, or those of several calls that were made side by side.
Causes = Cause | Sequence[Cause] | None


def listed(causes: Causes) -> Sequence[Cause]:
    return causes if isinstance(causes, list | tuple) else () if causes is None else (causes,)


def stored_cause(cause: Cause, masker: Masker) -> RecordCause:
    """The cause as a record holds it: as text, with its secrets masked."""
    if not isinstance(cause, Cause):
        raise InvalidInput(f"A cause must be a statelog.Cause, not {type(cause).__name__}.")
    given = "" if cause.input is None else masker.value(values.encode(cause.input, path=("cause", "input")))
    call_id = "" if cause.id is None else str(cause.id)
    return RecordCause(cause.kind, cause.name or "", call_id, given, error_text(cause.error, masker))


def error_text(error: str | BaseException | None, masker: Masker) -> str:
    text = f"{type(error).__name__}: {error}" if isinstance(error, BaseException) else str(error or "")
    return text and masker.text(text).encode(errors="backslashreplace").decode()
