"""The plain values in which an agent says who it is, and is told of directives and denials."""

from typing import Literal

from typing_extensions import TypedDict

DirectiveAction = Literal["pause", "stop", "release"]
TargetKind = Literal["agent", "family", "type", "tag"]


class DirectiveJson(TypedDict):
    """`target` is an agent's id, that of a family's first agent, a type, or a tag as `name=value`.

    `rule` and `alert` are empty unless a rule gave the order.
    """

    id: str
    action: DirectiveAction
    target_kind: TargetKind
    target: str
    author: str
    reason: str
    time: str
    rule: str
    alert: str
    rollback_to: int | None


class Subject(TypedDict):
    """An agent as it describes itself. `family` is its own id, unless it was spawned."""

    agent: str
    type: str
    tags: dict[str, str]
    family: str


def targets_of(subject: Subject) -> list[tuple[TargetKind, str]]:
    """Every target that takes in this agent, the narrowest first."""
    tags: list[tuple[TargetKind, str]] = [("tag", f"{k}={v}") for k, v in subject["tags"].items()]
    return [("agent", subject["agent"]), ("family", subject["family"]), ("type", subject["type"]), *tags]


class Ruling(TypedDict):
    action: Literal["go", "pause", "stop"]
    # The pause or stop that binds the agent. With "go", the release that has freed it, if one is known.
    directive: DirectiveJson | None
    # A release whose rollback the stored log shows neither as done nor as refused. It is carried out first.
    rollback: DirectiveJson | None
    # The pause or stop that binds the agent if it refuses that rollback.
    if_refused: DirectiveJson | None


class Denial(TypedDict):
    rule: str
    reason: str
    alert: str
