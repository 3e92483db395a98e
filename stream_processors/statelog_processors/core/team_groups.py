"""Each team has its own groups, so that its locks, resources, budgets and rates are not another team's.

A group of agents that a limited token writes has the team's key before its name. No name that such an agent
chooses can lead out of that, and the groups of all other agents keep their plain names.
"""

from functools import lru_cache

from statelog_schemas.teams import TEAM_HEADER, Team, team_key_in

# A team's key is JSON, which never holds this character.
_MARK = "\x1e"


def within(team_key: str, group: str) -> str:
    """The full name of a team's group. One that is a full name of that team already stays so."""
    prefix = f"{_MARK}{team_key}{_MARK}" if team_key else ""
    return group if group.startswith(prefix) else prefix + group


def split(name: str) -> tuple[str, str]:
    """The team's key and the plain name."""
    if name.startswith(_MARK):
        key, _, group = name[1:].partition(_MARK)
        if key and team_key_in([(TEAM_HEADER, key.encode(errors="replace"))]) == key:
            return key, group
    return "", name


@lru_cache(1000)
def common_tags(team_key: str) -> dict[str, str]:
    """The tags that all agents of the team have. Do not change the result."""
    return Team.from_key(team_key).filled("", {})[1]
