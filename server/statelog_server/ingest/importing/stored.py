"""What an import needs to know of the agents that the server has already."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol


class ImportedAgent(NamedTuple):
    latest_version: int
    # In hex, for the versions that were asked for.
    hashes: Mapping[int, str]
    # See conversation.py.
    cuts: Collection[int]


class ImportedAgents(Protocol):
    def look_up(self, agent_ids: Collection[str], versions: Collection[int]) -> dict[str, ImportedAgent]:
        """Those of the agents that are stored."""

    def first_state(self, agent_id: str) -> Any:
        """The state at version 0 of an agent that look_up() has found."""
