"""How a record says that a directive was obeyed, and finding such records again."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from statelog._delivery.journal import Journal
from statelog_schemas.errors import StatelogError
from statelog_schemas.limits import MIB
from statelog_schemas.messages.rulings import DirectiveJson
from statelog_schemas.record import decode_record
from statelog_schemas.record.calls import StoredCall, causes_of
from statelog_schemas.record.cause import Cause

# The server knows of anything older, since it is asked only while it can be reached.
SEARCHED_VERSIONS_MAX = 1000
SEARCHED_BYTES_MAX = 32 * MIB


def cause_of(directive: DirectiveJson, *, cannot_roll_back: str = "", error: str | None = None) -> Cause:
    facts: dict[str, Any] = {"author": directive["author"], "reason": directive["reason"]}
    optional = {
        "rule": directive["rule"],
        "alert": directive["alert"],
        "rollback_to": directive["rollback_to"],
        "cannot_roll_back": cannot_roll_back,
    }
    facts |= {name: value for name, value in optional.items() if value not in ("", None)}
    return Cause("directive", directive["action"], directive["id"], facts, error)


def described(directive: DirectiveJson) -> str:
    """The end of a sentence such as "It was paused"."""
    who = f"the rule {directive['rule']}" if directive["rule"] else directive["author"]
    return f"by {who}: {directive['reason']}" if directive["reason"] else f"by {who}."


def obeyed(journal: Journal, agent_id: str) -> Iterator[StoredCall]:
    """The directives in an agent's latest records, newest first, as far as the journal can say."""
    with suppress(StatelogError):
        last = journal.last_version(agent_id)
        messages = journal.between(agent_id, last, max(0, last - SEARCHED_VERSIONS_MAX), SEARCHED_BYTES_MAX)
        for version in sorted(messages, reverse=True):
            if b"directive" in messages[version]:
                causes = causes_of(decode_record(messages[version]))
                yield from (each for each in reversed(causes) if each.kind == "directive")
