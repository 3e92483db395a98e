"""Retention policies: which agents are kept for how long. docs/audit/retention.md shows the file."""

import re
from dataclasses import dataclass, replace
from enum import IntEnum

from statelog_processors.rules.source import Source, parse
from statelog_schemas.errors import InvalidInput
from statelog_schemas.times import may_mean_months, parse_duration
from statelog_sinks.clickhouse.engine import bind

POLICIES_MAX = 100
# The `before_us` of a policy that keeps everything: no record is that old.
FOREVER = -1

_DEFAULT = "default"


class Removable(IntEnum):
    """What a policy may remove. Each includes those before it."""

    VERSIONS = 0  # Old versions, up to an anchor.
    ENDED = 1  # A whole agent that has ended.
    IDLE = 2  # A whole agent whose runs have all finished.


@dataclass(frozen=True)
class Policy:
    name: str
    # What is dated up to this time may go.
    before_us: int = FOREVER
    remove: Removable = Removable.VERSIONS
    # In SQL, over a row of `records`.
    condition: str = "1"


@dataclass(frozen=True)
class Policies:
    """A record comes under the first of the `named` that it fits, or else under the default."""

    named: tuple[Policy, ...] = ()
    # Without one, what no policy names is kept for ever.
    default: Policy | None = None

    @property
    def in_order(self) -> list[Policy]:
        return [*self.named, self.default or Policy(_DEFAULT)]

    def with_default(self, before_us: int | None) -> "Policies":
        """A plain period or time is the default policy, and only ever removes old versions."""
        if before_us is None:
            return self
        if self.default:
            raise InvalidInput("The policies have a default, and a period or time was given too. Drop one.")
        return replace(self, default=Policy(_DEFAULT, max(FOREVER, before_us)))

    def respecting(self, standing: "Policies") -> "Policies":
        """These policies, except for the agents that one of the server's own names and keeps for ever."""
        holds = []
        for place, policy in enumerate(standing.named):
            if policy.before_us == FOREVER:
                outranked = " OR ".join(["0", *(each.condition for each in standing.named[:place])])
                condition = f"({policy.condition} AND NOT ({outranked}))"
                holds.append(Policy(f"{policy.name} (on the server)", condition=condition))
        return replace(self, named=(*holds, *self.named))


def parse_policies(content: bytes, file: str, now_us: int) -> Policies:
    """Read YAML or JSON. Raises RulesError, with the place of the mistake."""
    document = parse(content, file, None)
    fields = document.fields(optional=["policies", _DEFAULT])
    listed = fields["policies"].items() if "policies" in fields else []
    if len(listed) > POLICIES_MAX:
        raise fields["policies"].mistake(f"there are at most {POLICIES_MAX} policies")
    if not listed and _DEFAULT not in fields:
        raise document.mistake('expected "policies", a "default", or both')
    named: dict[str, Policy] = {}
    for source in listed:
        own = source.fields("name", "agents", "keep", optional=["remove"])
        if (name := own["name"].text()) in (*named, _DEFAULT):
            raise own["name"].mistake(f'the name "{name[:80]}" is taken')
        named[name] = replace(_policy(name, own, now_us), condition=_condition(own["agents"]))
    default = None
    if _DEFAULT in fields:
        default = _policy(_DEFAULT, fields[_DEFAULT].fields("keep", optional=["remove"]), now_us)
    return Policies(tuple(named.values()), default)


def _policy(name: str, fields: dict[str, Source], now_us: int) -> Policy:
    keep = fields["keep"].text().strip()
    if keep.lower() in ("forever", "for ever"):
        if "remove" in fields:
            raise fields["remove"].mistake("a policy that keeps for ever removes nothing; leave this out")
        return Policy(name)
    if may_mean_months(keep):
        raise fields["keep"].mistake("m could be minutes or months; write 30min, or 180d for six months")
    try:
        keep_us = parse_duration(keep)
    except InvalidInput:
        raise fields["keep"].mistake("expected forever, or a period such as 12h, 90d or 52w") from None
    choices = [each.name.lower() for each in Removable]
    remove = Removable[fields["remove"].choice(choices).upper()] if "remove" in fields else Removable.ENDED
    return Policy(name, max(0, now_us - keep_us), remove)


def _condition(agents: Source) -> str:
    fields = agents.fields(optional=["type", "id", "tags"])
    tests = []
    if "type" in fields:
        tests.append(bind("agent_type IN %(types)s", {"types": _choices(fields["type"])}))
    if "id" in fields:
        patterns = (re.sub(r"[%_\\]", r"\\\g<0>", each).replace("*", "%") for each in _choices(fields["id"]))
        tests.append(" OR ".join(bind("agent_id LIKE %(id)s", {"id": each}) for each in patterns))
    for name, values in fields["tags"].pairs() if "tags" in fields else ():
        given = {"name": name.text(), "values": _choices(values)}
        tests.append(bind("mapContains(tags, %(name)s) AND tags[%(name)s] IN %(values)s", given))
    if not tests:
        raise agents.mistake('expected a type, an id or tags; the policy for all other agents is "default"')
    return "(" + " AND ".join(f"({test})" for test in tests) + ")"


def _choices(source: Source) -> list[str]:
    if not source.items():
        raise source.mistake("expected a value or a list of them; as it is, no agent would match")
    return [item.text() for item in source.items()]
