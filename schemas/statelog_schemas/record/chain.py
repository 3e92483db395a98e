"""An agent's chain of records: writing the next one, and checking one that was read.

Writers, workers and readers all move a Head forward through these functions.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from statelog_schemas.errors import BrokenChain, InvalidInput, LimitExceeded
from statelog_schemas.limits import RECORD_BYTES_MAX, STATE_BYTES_MAX
from statelog_schemas.record.encoding import encode_record, envelope_problem
from statelog_schemas.record.model import ZERO_HASH, Anchor, Record, record_hash
from statelog_schemas.state import jsontext
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Editor, Op, apply_ops, parse_value
from statelog_schemas.times import now_us

# An anchor is due once the deltas since the last one outweigh both it and this minimum. Storage
# then stays linear, and a read costs the size of the state rather than the length of the history.
ANCHOR_BYTES_MIN = 32 * 1024
_RECORD_WEIGHT = 160
_OP_WEIGHT = 8
_CLOCK_ENTRY_WEIGHT = 32
# Two clocks that differ by no more than this are both taken to be right.
CLOCK_SKEW_US_MAX = 60_000_000


@dataclass(slots=True)
class Base:
    """What the latest anchor established."""

    version: int = -1
    hash: bytes = ZERO_HASH
    weight: int = 0
    schema_version: int = 0
    resources: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Head:
    """An agent after one of its records. Head() is an agent before its first. Never changed in place."""

    version: int = -1
    hash: bytes = ZERO_HASH
    time_us: int = 0
    state: Json = None
    # Exact on an anchor. After it, an estimate from the ops that errs on the high side.
    state_bytes: int = 0
    # The weight of the records since the anchor.
    delta_bytes: int = 0
    clock: dict[str, int] = field(default_factory=dict)
    base: Base = field(default_factory=Base)


def extend(
    head: Head,
    record: Record,
    state: Json,
    *,
    anchor_reason: str = "",
    metadata: Callable[[], Json] = dict,
    schema_version: int | None = None,
    resources: dict[str, str] | None = None,
) -> tuple[Head, bytes]:
    """Complete `record` in place as the one after `head`, and return the new head and its bytes.

    The caller gives the record its meaning and its ops, and `state` is the logged state after
    them. This sets the version, the hashes and any anchor, and the time as time_after() says.
    `anchor_reason` asks for an anchor, as does a change of schema version or resources.
    """
    base = head.base
    record.version = head.version + 1
    record.prev_hash = head.hash
    record.time_us = time_after(head, record.time_us, record.imported)
    schema_version = base.schema_version if schema_version is None else schema_version
    resources = base.resources if resources is None else resources
    after = _following(head, record, state)

    if after.state_bytes > STATE_BYTES_MAX:
        after.state_bytes = _checked_size(jsontext.size(state))
    if after.delta_bytes - head.delta_bytes > 2 * STATE_BYTES_MAX and record.ops:
        # Very many small ops can outweigh both states together.
        record.ops = [Op("replace", "", jsontext.dumps(head.state), jsontext.dumps(state))]
    if record.version == 0 or schema_version != base.schema_version or resources != base.resources:
        anchor_reason = anchor_reason or record.kind
    elif after.delta_bytes > max(ANCHOR_BYTES_MIN, base.weight):
        anchor_reason = anchor_reason or "size"
    if anchor_reason:
        record.anchor = Anchor(
            state=jsontext.dumps(state),
            state_hash=jsontext.state_hash(state),
            schema_version=schema_version,
            previous_version=base.version,
            previous_hash=base.hash,
            reason=anchor_reason,
            metadata=jsontext.dumps(metadata()),
            clock=after.clock,
            resources=resources,
        )

    message = _finish(record)
    after.hash = record.hash
    if record.anchor is not None:
        after = _anchored(record, record.anchor, state)
        _checked_size(after.state_bytes)
    return after, message


def time_after(head: Head, time_us: int, imported: bool) -> int:
    """The time of the record after `head`. An earlier one is moved up to that of `head`.

    The exception is a head far ahead of this machine's clock: one of the two clocks is wrong, and keeping
    its time would spoil every later record. An import must not depend on the clock, so it always moves up.
    """
    if time_us < head.time_us and (imported or head.time_us <= now_us() + CLOCK_SKEW_US_MAX):
        return head.time_us
    return time_us


def advance(head: Head, record: Record) -> Head:
    """The head after the next record. Raises BrokenChain unless the record holds up in every way."""
    return _advance(head, record, apply_ops)


def start(record: Record) -> Head:
    """The head at an anchored record, without knowing those before it."""
    _check_hash(record)
    if record.anchor is None:
        raise _broken(record, "anchor", "has no anchor to start from")
    return _anchored(record, record.anchor, _anchor_state(record, record.anchor))


def checked(record: Record) -> Record:
    """The record, if it matches its own hash. Raises BrokenChain."""
    _check_hash(record)
    return record


def replay(records: Iterable[Record], head: Head | None = None) -> Head:
    """Check and apply consecutive records, after `head` or else from the first one's anchor."""
    remaining = iter(records)
    if head is None:
        if (first := next(remaining, None)) is None:
            raise InvalidInput("There are no records to replay.")
        head = start(first)
    editor = Editor(head.state)

    def edit(state: Json, ops: list[Op]) -> Json:
        nonlocal editor
        if state is not editor.state:
            editor = Editor(state)
        for op in ops:
            editor.apply(op)
        return editor.state

    for record in remaining:
        head = _advance(head, record, edit)
    return head


def missing(agent_id: str, version: int) -> BrokenChain:
    """The error for a gap in a chain."""
    message = f"Version {version} of agent {agent_id!r} is missing."
    return BrokenChain(message, agent_id=agent_id, version=version, problem="gap")


def unlinked(record: Record) -> BrokenChain:
    """The error for a record whose `prev_hash` is not the hash of the version before it."""
    return _broken(record, "link", "does not follow from the version before it")


def _advance(head: Head, record: Record, edit: Callable[[Json, list[Op]], Json]) -> Head:
    if record.version != head.version + 1:
        raise missing(record.agent_id, head.version + 1)
    if record.prev_hash != head.hash:
        _check_hash(record)
        raise unlinked(record)
    if record.version == 0:
        return start(record)
    _check_hash(record)
    try:
        state = edit(head.state, record.ops)
    except InvalidInput as error:
        raise _broken(record, "op", f"cannot be applied. {str(error).rstrip('.')}") from None
    if (anchor := record.anchor) is None:
        return _following(head, record, state)
    if (anchor.previous_version, anchor.previous_hash) != (head.base.version, head.base.hash):
        raise _broken(record, "anchor", "has an anchor that does not link to the previous one")
    if jsontext.is_written_as(state, anchor.state):
        # So it is unless the keys are in another order, and the anchor then need not be parsed.
        _check_state_hash(record, anchor, anchored := state)
    elif jsontext.fingerprint(state) != jsontext.fingerprint(anchored := _anchor_state(record, anchor)):
        raise _broken(record, "anchor", "has an anchor that differs from the replayed state")
    return _anchored(record, anchor, anchored)


def _following(head: Head, record: Record, state: Json) -> Head:
    weight = _RECORD_WEIGHT + _CLOCK_ENTRY_WEIGHT * len(record.clock)
    growth = 0
    for name, path, old, new in record.ops:
        weight += _OP_WEIGHT + len(path) + len(old) + len(new)
        growth += _byte_length(new) - len(old)
        if name == "add":
            growth += jsontext.size(path.rpartition("/")[2]) + 2
        elif name == "trim":
            growth += 2
    return Head(
        record.version,
        record.hash,
        record.time_us,
        state,
        head.state_bytes + growth,
        head.delta_bytes + weight,
        {**head.clock, **record.clock} if record.clock else head.clock,
        head.base,
    )


def _anchored(record: Record, anchor: Anchor, state: Json) -> Head:
    state_bytes = _byte_length(anchor.state)
    weight = state_bytes + len(anchor.metadata) + _CLOCK_ENTRY_WEIGHT * len(anchor.clock)
    base = Base(record.version, record.hash, weight, anchor.schema_version, anchor.resources)
    return Head(record.version, record.hash, record.time_us, state, state_bytes, 0, anchor.clock, base)


def _anchor_state(record: Record, anchor: Anchor) -> Json:
    try:
        state = parse_value(anchor.state)
    except InvalidInput as error:
        raise _broken(record, "anchor", f"has an unreadable anchor. {str(error).rstrip('.')}") from None
    _check_state_hash(record, anchor, state)
    return state


def _check_state_hash(record: Record, anchor: Anchor, state: Json) -> None:
    if jsontext.state_hash(state) != anchor.state_hash:
        raise _broken(record, "anchor", "has an anchor that does not match its state hash")


def _finish(record: Record) -> bytes:
    try:
        record.hash = record_hash(record)
    except (UnicodeEncodeError, TypeError):
        raise InvalidInput("Ids, types, intents, causes and tags must be valid Unicode strings.") from None
    if problem := envelope_problem(record):
        raise InvalidInput(problem)
    message = encode_record(record)
    if len(message) > RECORD_BYTES_MAX:
        raise LimitExceeded(
            f"The record would have {len(message):,} bytes; the limit is {RECORD_BYTES_MAX:,}."
        )
    return message


def _byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _checked_size(state_bytes: int) -> int:
    if state_bytes > STATE_BYTES_MAX:
        raise LimitExceeded(
            f"The state would have {state_bytes:,} bytes; the limit is {STATE_BYTES_MAX:,}. "
            "Log a large artifact as a digest and a URI."
        )
    return state_bytes


def _check_hash(record: Record) -> None:
    if record_hash(record) != record.hash:
        raise _broken(record, "hash", "does not match its hash")


def _broken(record: Record, problem: str, what: str) -> BrokenChain:
    return BrokenChain(
        f"Version {record.version} of agent {record.agent_id!r} {what}.",
        agent_id=record.agent_id,
        version=record.version,
        problem=problem,
    )
