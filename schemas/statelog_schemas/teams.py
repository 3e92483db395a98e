"""A team is the part of the fleet that a token is limited to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Team:
    """The agents that have one of the types and, for each tag named, one of its values.

    Without types any type will do, so the empty team is the whole fleet.
    """

    types: tuple[str, ...] = ()
    # Each tag's name with its values. Both are sorted, so that equal limits are equal teams.
    tags: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @classmethod
    def of(cls, types: Iterable[str] = (), tags: Iterable[tuple[str, str]] = ()) -> Self:
        values: dict[str, set[str]] = {}
        for name, value in tags:
            values.setdefault(name, set()).add(value)
        by_name = tuple((name, tuple(sorted(values[name]))) for name in sorted(values))
        return cls(tuple(sorted(set(types))), by_name)

    @property
    def is_limited(self) -> bool:
        return bool(self.types or self.tags)

    def covers(self, agent_type: str, tags: Mapping[str, str]) -> bool:
        if self.types and agent_type not in self.types:
            return False
        return all(tags.get(name) in values for name, values in self.tags)


WHOLE_FLEET = Team()
