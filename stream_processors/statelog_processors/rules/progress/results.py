"""When two results count as the same. Rules keep these digests, and never an output itself.

Outputs must be equal, since any difference may be progress. Failures need only be alike.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

from statelog_processors.core.rule import digest
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Record
from statelog_schemas.record.calls import StoredCall
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json

# Only a few dozen digests are ever compared with each other, and many are kept for each agent.
DIGEST_LENGTH = 12
# Of a longer failure, only the end is searched for what is incidental.
FAILURE_CHARACTERS_MAX = 4000
# The key in `ext` that marks a record as one step of a graph. Its intent names the nodes that ran.
GRAPH_STEP = "checkpoint"

# What differs between two failures of one sort. Small numbers stay, since "2 tests failed" is progress.
_INCIDENTAL = re.compile(
    r"""
    0x[0-9a-f]+ | \b[0-9a-f][0-9a-f-]{11,}\b                          # addresses and UUIDs
    | \d{4}-\d\d-\d\d[T\ ][\d:.]+ | \b\d\d:\d\d:\d\d(\.\d+)?          # times
    | \b\d+\.\d+\ ?m?s\b | \b\d+\ ?ms\b | \b(retry|again)\ (after|in)\ [\d.]+
    | \b(request|trace|correlation)[\ _-]?id\W{1,8}[\w-]+             # request id: anything
    | \b(request|req|trace|ref|reference|ticket|incident|attempt|try|call|id)
        ([\ _-]?(id|number|no))?[\W_]{1,8}[a-z_-]{0,40}\d[\w-]*       # attempt 3, req_a1
    | \#\d+ | \b\d{5,}\b(?!\ [a-z]|/)                                 # a long number that counts nothing
    | \b(?=[a-z]{0,40}\d)(?=\d{0,40}[a-z])([0-9a-f]{8,}|[0-9a-z]{16,})\b  # random letters and digits
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Many tools and frameworks hand a failure to the model as an ordinary output, and transcripts keep no more.
_FAILURE_TEXT = re.compile(
    r"\s*(\w{0,40}(error|exception) ?:|error (\d|executing|calling|invoking|while)|an error occurred"
    r"|traceback \(most recent)",
    re.IGNORECASE,
)
# What a chat message says. Its other members, such as ids, times and token counts, are new each time.
_SAID = ("role", "type", "name", "content")


def short_digest(value: Json) -> str:
    return digest(value)[:DIGEST_LENGTH]


def parsed(text: str) -> Json:
    """A call's input or output. None if it is unknown, and the text itself if that is not JSON."""
    try:
        return jsontext.loads(text) if text else None
    except InvalidInput:
        return text


def failure_of(call: StoredCall) -> str:
    """The call's error, or an output that plainly reports one. Otherwise empty."""
    if call.error or not call.output:
        return call.error
    return _failure_in(call.output)


@lru_cache(1)  # Several rules ask about one call in turn.
def _failure_in(text: str) -> str:
    output = parsed(text)
    if type(output) is str and output.startswith("{") and len(output) <= FAILURE_CHARACTERS_MAX:
        output = parsed(output)
    if type(output) is str:
        return output if _FAILURE_TEXT.match(output) else ""
    if type(output) is dict and (
        output.get("status") == "error"
        or any(_is_set(output.get(key)) for key in ("error", "is_error", "isError"))
    ):
        return jsontext.dumps(output)
    return ""


def _is_set(error: Json) -> bool:
    """Some services always send an `error`, with a code that stands for success."""
    code = error.get("code", "unknown") if type(error) is dict else error
    return bool(error) and str(code).lower() not in ("0", "200", "ok", "success", "none", "false")


def failure_digest(failure: str, quoted: Iterable[str] = ()) -> str:
    """What is left of a failure without its incidental parts, and without the `quoted` arguments."""
    start, text = failure[:-FAILURE_CHARACTERS_MAX], _INCIDENTAL.sub("_", failure[-FAILURE_CHARACTERS_MAX:])
    for word in sorted({_INCIDENTAL.sub("_", word) for word in quoted}, key=lambda word: (-len(word), word)):
        begin = text.find(word)
        while begin >= 0:
            end = begin + len(word)
            if not (text[begin - 1 : begin].isalnum() or text[end : end + 1].isalnum()):
                text, end = f"{text[:begin]}_{text[end:]}", begin + 1
            begin = text.find(word, end)
    return digest(start + text)


def words_of(arguments: Json) -> list[str]:
    """The longest parts of a call's arguments, which an error may quote."""
    _add_words(arguments, 0, words := list[str]())
    return sorted(words, key=len)[-16:]


def _add_words(value: Json, depth: int, words: list[str]) -> None:
    kind = type(value)
    if kind is str:
        pieces = dict.fromkeys([value, *value.split(None, 16)[:16]])
        words += [each for each in pieces if 0 < len(each) <= 200]
    elif kind is int or kind is float:
        words.append(str(value))
    elif (kind is dict or kind is list) and depth < 8:
        for item in value.values() if kind is dict else value:
            _add_words(item, depth + 1, words)


def joins_conversation(record: Record) -> bool:
    """Whether the record adds to a conversation, outside a graph, so that the model will see it."""
    return GRAPH_STEP not in record.ext and any(
        op.op == "add" and op.path.rpartition("/")[0] in ("/messages", "/events") for op in record.ops
    )


def writes_digest(record: Record, state: Json) -> str:
    """What a graph's step wrote, wherever in a list it landed. `state` is the state after it."""
    writes = []
    for op in record.ops:
        path = pointer.parse(op.path)
        if _is_incidental(path, state):
            continue
        if op.op in ("add", "remove") and path and type(pointer.lookup(state, path[:-1])) is list:
            path = path[:-1]
        writes.append([op.op, list(path), _said(parsed(op.new or op.old))])
    return short_digest(writes)


def _is_message(value: Json) -> bool:
    return (
        type(value) is dict
        and "content" in value
        and ("role" in value or value.get("type") in ("ai", "human", "system", "tool"))
    )


def _is_incidental(path: pointer.Tokens, state: Json) -> bool:
    for token in path:
        if _is_message(state):
            return token not in _SAID
        state = pointer.lookup(state, (token,))
    return False


def _said(value: Json) -> Json:
    if _is_message(value):
        return [value.get(key) for key in _SAID]
    if type(value) is dict:
        return {key: _said(item) for key, item in value.items()}
    return [_said(item) for item in value] if type(value) is list else value
