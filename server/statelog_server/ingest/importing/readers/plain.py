"""The two formats of statelog's own: whole states, and changes."""

from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Kind
from statelog_schemas.record.cause import Cause, Usage
from statelog_schemas.state.pointer import MISSING
from statelog_server.ingest.changes import JsonChange
from statelog_server.ingest.importing.fields import TIME_KEYS, dig, name_of, timed, typed
from statelog_server.ingest.importing.readers.base import FormatReader
from statelog_server.ingest.importing.shapes import EventWatch, talk_in

_AGENT_KEYS = ("agent", "agent_id")
_CHANGE_KEYS = {*_AGENT_KEYS, *TIME_KEYS, "state", "patch", "intent", "cause", "kind", "type", "tags"}
_KINDS = ("mutate", "checkpoint", "crash", "end")


class StatesReader(FormatReader):
    @cached_property
    def _watch(self) -> EventWatch:
        return EventWatch()

    def read(self, value: Any) -> None:
        self.unknown = self.unknown or talk_in(value) or ("events" if self._watch.sees_events(value) else "")
        self.changes.append(JsonChange(agent_id=self.stem, state=value))


class ChangesReader(FormatReader):
    @staticmethod
    def recognises(value: Any) -> bool:
        return is_change(value) or (type(value) is list and (not value or is_patch(value)))

    def read(self, value: Any) -> None:
        if type(value) is dict and (foreign := value.keys() - _CHANGE_KEYS):
            self.unknown = self.unknown or talk_in({key: value[key] for key in foreign})
        change = plain_change(value, self.stem)
        if isinstance(change.cause, Cause) and has_call_details(value):
            figures = typed(value["cause"], "usage", dict)
            if strangers := figures.keys() - set(Usage.__slots__):
                raise InvalidInput(f'A "usage" has {", ".join(Usage.__slots__)}, and not {min(strangers)!r}.')
            usage = Usage(**figures) if figures else None
            change.cause = replace(change.cause, output=value["cause"].get("output"), usage=usage)
        self.changes.append(change)


def is_change(value: Any) -> bool:
    keys = value.keys() if type(value) is dict else set[str]()
    return bool(keys & {"state", "patch"} and (keys & set(_AGENT_KEYS) or keys <= _CHANGE_KEYS))


def is_patch(value: list[Any]) -> bool:
    return type(value[0]) is dict and {"op", "path"} <= value[0].keys()


def has_call_details(value: Any) -> bool:
    """Whether a change's cause has the fields that release 0.1 passed over."""
    return dig(value, "cause", "output") is not None or bool(dig(value, "cause", "usage"))


def plain_change(value: Any, stem: str) -> JsonChange:
    """A change as release 0.1 read it too. Its records must stay the same."""
    if type(value) is list:
        return JsonChange(agent_id=stem, patch=value)
    kind, cause = typed(value, "kind", str) or "mutate", typed(value, "cause", dict)
    if kind not in _KINDS:
        raise InvalidInput(f'"kind" is one of {", ".join(_KINDS)}.')
    if ("state" in value) == ("patch" in value) and ("state" in value or (kind == "mutate" and not cause)):
        raise InvalidInput('Expected either "state" or "patch".')
    texts: dict[str, Any] = {name: name_of(cause, name) for name in ("kind", "name", "id", "error")}
    return JsonChange(
        agent_id=name_of(value, *_AGENT_KEYS) or stem,
        state=value.get("state", MISSING),
        patch=typed(value, "patch", list),
        kind=cast(Kind, kind),
        intent=typed(value, "intent", str),
        cause=Cause(**texts, input=cause.get("input")) if cause else None,
        agent_type=typed(value, "type", str),
        tags={name: str(text) for name, text in typed(value, "tags", dict).items()},
        fields=timed(value),
    )
