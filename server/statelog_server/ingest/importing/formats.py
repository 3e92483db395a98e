"""The formats that import knows, and telling a file's format from its first values."""

from collections.abc import Iterator, Sequence
from enum import StrEnum

from statelog_schemas.errors import InvalidInput
from statelog_server.ingest.importing.fields import dig
from statelog_server.ingest.importing.files import Item
from statelog_server.ingest.importing.readers.adk import AdkReader
from statelog_server.ingest.importing.readers.ag_ui import AgUiReader, is_event
from statelog_server.ingest.importing.readers.atif import AtifReader
from statelog_server.ingest.importing.readers.base import FormatReader
from statelog_server.ingest.importing.readers.chat import ChatReader, ResponsesReader
from statelog_server.ingest.importing.readers.claude_code import ClaudeCodeReader
from statelog_server.ingest.importing.readers.codex import CodexReader
from statelog_server.ingest.importing.readers.messages import is_message
from statelog_server.ingest.importing.readers.mini_swe_agent import MiniSweAgentReader
from statelog_server.ingest.importing.readers.openhands import OpenHandsReader
from statelog_server.ingest.importing.readers.otlp import OtlpReader
from statelog_server.ingest.importing.readers.plain import ChangesReader, StatesReader, is_patch
from statelog_server.ingest.importing.readers.pydantic_ai import PydanticAiReader
from statelog_server.ingest.importing.readers.response_items import is_item
from statelog_server.ingest.importing.readers.swe_agent import SweAgentReader
from statelog_server.ingest.importing.readers.tau_bench import TauBenchReader
from statelog_server.ingest.importing.shapes import talk_in

# How many of a file's values are looked at to tell its format.
HEAD_VALUES = 50


class Format(StrEnum):
    changes = "changes"
    states = "states"
    chat = "chat"
    openai_responses = "openai-responses"
    pydantic_ai = "pydantic-ai"
    adk = "adk"
    claude_code = "claude-code"
    codex = "codex"
    openhands = "openhands"
    swe_agent = "swe-agent"
    mini_swe_agent = "mini-swe-agent"
    atif = "atif"
    tau_bench = "tau-bench"
    ag_ui = "ag-ui"
    otlp = "otlp"


# In the order in which they are tried: those with the most telling marks come first.
READERS: dict[Format, type[FormatReader]] = {
    Format.otlp: OtlpReader,
    Format.atif: AtifReader,
    Format.swe_agent: SweAgentReader,
    Format.mini_swe_agent: MiniSweAgentReader,
    Format.tau_bench: TauBenchReader,
    Format.claude_code: ClaudeCodeReader,
    Format.codex: CodexReader,
    Format.ag_ui: AgUiReader,
    Format.adk: AdkReader,
    Format.openhands: OpenHandsReader,
    Format.pydantic_ai: PydanticAiReader,
    Format.changes: ChangesReader,
    Format.openai_responses: ResponsesReader,
    Format.chat: ChatReader,
    Format.states: StatesReader,
}
# These have lines of so many kinds that the first need not show the format.
_TOLD_BY_ANY_LINE = (Format.claude_code, Format.codex, Format.ag_ui, Format.otlp)


def parts(item: Item) -> Iterator[Item]:
    """A document that lists runs, events or changes is those. AG-UI's may be in lists by name."""
    value = item.value
    if type(value) is list and value and not (is_message(value[0]) or is_item(value[0]) or is_patch(value)):
        yield from (item._replace(value=each, part=f"item {at}") for at, each in enumerate(value, 1))
    elif type(value) is dict and value and all(is_event(dig(each, 0)) for each in value.values()):
        for name, events in value.items():
            yield from (
                item._replace(value=each, part=f"{name}, item {at}") for at, each in enumerate(events, 1)
            )
    else:
        yield item


def detect(head: Sequence[Item]) -> Format:
    """`head` is the file's first values. Raises InvalidInput for a document of no known format."""
    first = head[0]
    tried = (each for each in READERS if each is not Format.states)
    found = next((each for each in tried if READERS[each].recognises(first.value)), None)
    later = (Format.openai_responses,) if found is Format.chat else () if found else _TOLD_BY_ANY_LINE
    for each in later:
        if any(READERS[each].recognises(item.value) for item in head):
            return each
    if found:
        return found
    if first.line is None and not first.part:
        raise InvalidInput(refusal(talk_in(first.value)))
    return Format.states


def refusal(what: str) -> str:
    """Why nothing of a file is stored. `what` is what it holds, such as "tool calls", if that is known."""
    reason = f"It holds {what} in a shape that import does not know" if what else "Its format is not known"
    return (
        f"{reason}, so nothing of it was stored. Pass --format states to store each value as a whole state, "
        "or --format with the name of its format."
    )
