"""Whether an agent reads as a conversation."""

from contextlib import suppress

from statelog_history.reader import MAIN, Reader
from statelog_schemas.errors import BrokenChain
from statelog_schemas.record.calls import CALL_KINDS, CALLS, KIND_SPELLINGS
from statelog_server.conversation.message_list import holds_messages

# Only so many of an agent's latest versions are looked at.
VERSIONS_SEARCHED = 2000

# An adapter's or an import's calls have a stage.
_CONVERSES = f"""position(ext['{CALLS}'], '"stage":') > 0
    OR (cause_kind = 'llm_call' AND multiSearchAny(ext['{CALLS}'], ['"output":', '"output_at":']))"""


def traits_of(reader: Reader, agent_id: str, latest: int) -> tuple[bool, bool]:
    """Whether it has calls, and whether it has messages: in its state, or in what its calls say."""
    [[calls, said]] = reader.engine.rows(
        f"""SELECT countIf(cause_kind IN %(kinds)s), countIf({_CONVERSES}) FROM records
        WHERE {MAIN} AND version > %(since)s""",
        {"agent": agent_id, "kinds": [*CALL_KINDS, *KIND_SPELLINGS], "since": latest - VERSIONS_SEARCHED},
    )
    # A damaged agent still has a page, where reading its state names the damage.
    with suppress(BrokenChain):
        said = said or holds_messages(reader.head(agent_id, latest).state)
    return bool(calls), bool(said)
