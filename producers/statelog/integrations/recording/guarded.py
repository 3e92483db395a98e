"""Which tools wait for a verdict, and the form in which the rules see their arguments."""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from difflib import get_close_matches
from enum import Enum
from typing import Any

from statelog.integrations.recording.forms import logged_form
from statelog_schemas.errors import InvalidInput

# The names of tools, or one name, or True for all.
Guarded = Collection[str] | str | bool

logger = logging.getLogger("statelog")


class GuardedTools:
    """An adapter's `guarded=`. A misspelt name would guard nothing, so it also keeps track of real ones."""

    def __init__(self, given: Guarded | None = ()) -> None:
        self._is_all = given is True
        names: Any = [given] if isinstance(given, str) else () if isinstance(given, bool | None) else given
        names = [*names] if isinstance(names, Iterable) else [names]
        for each in names:
            if not (isinstance(each, str) and each):
                raise InvalidInput(f"guarded= takes the names of tools, or True for all, not {each!r}.")
        self._names = frozenset(names)
        # The names that no tool has had so far, until that has been warned of.
        self.unmet = self._names
        self._met: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return self._is_all or bool(self._names)

    def __contains__(self, name: object) -> bool:
        return self._is_all or name in self._names

    def meet(self, names: Iterable[str]) -> None:
        if self.unmet:
            self._met = self._met.union(names)
            self.unmet -= self._met

    def warn_of_unmet(self) -> None:
        """Once, after a run that has had tools."""
        if self._met:
            unmet, self.unmet = self.unmet, frozenset()
            for name in sorted(unmet):
                hint = "".join(f" Did you mean {each!r}?" for each in get_close_matches(name, self._met, 1))
                logger.warning("guarded= names %r, but no tool of this run had that name.%s", name, hint)


def as_json_arguments(value: Any) -> Any:
    """Arguments that a framework has validated, as the JSON that a model would have written for them."""
    from pydantic_core import to_jsonable_python  # Each of the frameworks brings it.

    if isinstance(value, Enum):
        return as_json_arguments(value.value)
    if isinstance(value, Decimal):  # A rule compares it with numbers.
        return int(value) if value.is_finite() and value == value.to_integral() else float(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(as_json_arguments, value)]
    if getattr(value, "__pydantic_root_model__", False):
        return as_json_arguments(value.root)
    if isinstance(value, Mapping) or hasattr(type(value), "__pydantic_fields_set__"):
        return {as_json_arguments(key): as_json_arguments(each) for key, each in dict(value).items()}
    if dataclasses.is_dataclass(type(value)):
        return {each.name: as_json_arguments(getattr(value, each.name)) for each in dataclasses.fields(value)}
    return to_jsonable_python(value, bytes_mode="base64", fallback=logged_form)
