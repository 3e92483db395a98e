"""A team is the part of the fleet that a token is limited to."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

# An sql rule with this label, set to "true", shows each alert to the teams that have the alert's agent.
SHOWN_TO_TEAMS = "shown_to_teams"
# The Kafka header that carries the key of the team whose token delivered a record.
TEAM_HEADER = "statelog-team"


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

    def filled(self, agent_type: str, tags: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        """A type and tags, with what they leave out added wherever the team allows only one value."""
        only_type = self.types[0] if len(self.types) == 1 else ""
        only_tags = {name: values[0] for name, values in self.tags if len(values) == 1}
        return agent_type or only_type, only_tags | dict(tags)

    @cached_property
    def key(self) -> str:
        """The team as text that from_key() reads. That of the whole fleet is empty."""
        return json.dumps([self.types, dict(self.tags)], separators=(",", ":")) if self.is_limited else ""

    @classmethod
    def from_key(cls, key: str) -> Self:
        types, tags = json.loads(key) if key else ([], {})
        return cls.of(types, ((name, value) for name, values in tags.items() for value in values))

    def spelled(self) -> str:
        """For a sentence that ends in the words: agents with ..."""
        parts = [f"the type {' or '.join(map(repr, self.types))}"] if self.types else []
        parts += [f"the tag {' or '.join(f'{name}={each}' for each in values)}" for name, values in self.tags]
        return " and ".join(parts)


WHOLE_FLEET = Team()


def team_key_in(headers: Iterable[tuple[str, str | bytes | None]]) -> str:
    """The key that a Kafka message's headers give. Anything that is no key counts as none."""
    for name, value in headers:
        if name == TEAM_HEADER and isinstance(value, bytes):
            return _checked_key(value)
    return ""


@lru_cache(1000)
def _checked_key(given: bytes) -> str:
    try:
        team = Team.from_key(given.decode())
        "".join([*team.types, *(text for name, values in team.tags for text in (name, *values))]).encode()
    except (ValueError, TypeError, AttributeError, RecursionError):
        return ""
    return team.key
