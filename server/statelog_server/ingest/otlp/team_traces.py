"""What a team's limits mean for its spans. No I/O.

Any sender can give any trace id, so each team's spans form traces of their own. In the buffer, such a trace
has the team's key behind its id.
"""

import hashlib
from dataclasses import replace

from statelog_schemas.record import Record
from statelog_schemas.teams import Team
from statelog_server.ingest.changes import JsonChange
from statelog_server.ingest.otlp.spans import TracedSpan


def kept_apart(name: str, team: Team) -> str:
    return f"{name} {team.key}" if team.is_limited else name


def plain_id(buffered_id: str) -> str:
    return buffered_id.partition(" ")[0]


def team_of_trace(buffered_id: str) -> Team:
    return Team.from_key(buffered_id.partition(" ")[2])


def own_prefix(team: Team) -> str:
    """What goes before the id of a conversation that is taken outside the team."""
    return f"otlp-{hashlib.sha256(team.key.encode()).hexdigest()[:8]}/"


def is_outside(span: TracedSpan, team: Team) -> bool:
    """Whether the span gives a tag another value than the team allows."""
    return any(name in span.tags and span.tags[name] not in values for name, values in team.tags)


def covered(change: JsonChange, last: Record | None, team: Team) -> JsonChange:
    """The change with the team's type and tags, which spans have no way to give.

    Where the team has several values and the spans name none of them, it is the first in the alphabet.
    """
    tags = {**(last.tags if last else {}), **change.tags}
    lacking = {name: values[0] for name, values in team.tags if tags.get(name) not in values}
    agent_type = change.agent_type or (last.agent_type if last else "")
    if team.types and agent_type not in team.types:
        change = replace(change, agent_type=team.types[0])
    return replace(change, tags={**change.tags, **lacking})
