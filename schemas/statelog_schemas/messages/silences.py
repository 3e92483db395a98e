"""A person's order to hold back the notifications of some alerts for a time."""

from dataclasses import dataclass, field

from statelog_schemas.messages.alerts import Alert


@dataclass(frozen=True, kw_only=True)
class Silence:
    """An empty `rule`, `agent_id` or `agent_type` stands for any."""

    id: str
    rule: str = ""
    agent_id: str = ""
    agent_type: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    starts_us: int
    ends_us: int
    author: str
    reason: str
    # Who has ended it early.
    ended_by: str = ""

    def covers(self, alert: Alert) -> bool:
        """Whatever the time."""
        return (
            self.rule in ("", alert.rule)
            and self.agent_id in ("", alert.agent_id)
            and self.agent_type in ("", alert.agent_type)
            and self.tags.items() <= alert.tags.items()
        )
