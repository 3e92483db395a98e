"""Turns an incident into a rules test: a stretch of real history that gives the alert again.

Nothing is taken on trust. Each candidate is run as a test, from the smallest up, until one gives the alert.
"""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from statelog_processors.core.alerting import SECOND_US
from statelog_processors.core.rule import Rule, RuleSet
from statelog_processors.rules.plain import prune
from statelog_processors.rules.progress.results import GRAPH_STEP, parsed
from statelog_processors.rules.scripted_agent import STEP_KINDS
from statelog_processors.rules.scripts import TEST_FILE_SCALE, fired_in, run_test
from statelog_processors.rules.source import RulesError, Source, parse
from statelog_schemas.errors import InvalidInput
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.record import Record, chain
from statelog_schemas.record.calls import StoredCall, causes_of
from statelog_schemas.record.marks import UNLOGGED, Family, run_of
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.diff import diff_ops
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Editor
from statelog_schemas.state.pointer import Tokens

RECORDS_MAX = 20_000
# Rules that span agents wait a moment for records that are still on their way.
SETTLE_US = 5 * SECOND_US
# These never look at the state, so their tests leave it out.
_STATELESS_KINDS = (
    "loop",
    "repeated_failure",
    "failed_run",
    "crash",
    "unlogged",
    "stall",
    "spike",
    "spawning",
    "budget",
)
_WHOLE_STATE: list[Tokens] = [()]

Fields = dict[str, Any]


class Incident(NamedTuple):
    """A stored alert. `agent_id` is empty for one on a whole type."""

    id: str
    rule: str
    agent_id: str
    version: int
    summary: str
    started_us: int
    values: dict[str, Json]


class _Excerpt(NamedTuple):
    """An agent's records, of which those from the place `first` on go into the test."""

    records: Sequence[Record]
    first: int = 0


def extract(incident: Incident, records: Iterable[Record], rules: RuleSet, rules_file: str | None) -> str:
    """The text of a test file, from the main lines of the agents that the alert is about.

    `rules_file` is how the text names the rules. Raises InvalidInput if the alert does not come again.
    """
    rule = next((each for each in rules.rules if each.identity.name == incident.rule), None)
    if rule is None:
        raise InvalidInput(
            f"{incident.rule} is not among these rules. If it comes from a rules file, name that file with "
            "--rules. Alerts on the log's integrity and on failing rules cannot be made into tests."
        )
    if rule.kind == "sql":
        raise InvalidInput(
            "A query may read the whole log, so its alert cannot be made into a test. Backtest it."
        )
    for excerpts, paths, is_exact in _candidates(incident, rule, records):
        test = _test(incident, rule, excerpts, paths)
        alerts = fired_in(Source.of(test), rules)
        if any(_is_it(each, incident, is_exact) for each in alerts):
            return _checked_text(
                incident, test | {"expect": list(map(_expectation, alerts))}, rules, rules_file
            )
    raise InvalidInput(
        f"These rules do not give {incident.rule} again on the stored history, or not within {RECORDS_MAX:,} "
        "records. The rule may have changed, the records may have expired or be on a losing branch, or the "
        "alert came from when they arrived."
    )


def _candidates(
    incident: Incident, rule: Rule, records: Iterable[Record]
) -> Iterator[tuple[list[_Excerpt], Sequence[Tokens], bool]]:
    """The excerpts, the parts of their states to keep, and whether the alert must read the very same."""
    ordered = sorted(records, key=lambda record: (record.agent_id, record.version))
    lines = [list(line) for _, line in groupby(ordered, key=lambda record: record.agent_id)]
    paths = _paths_read(rule, incident)
    is_on_family = incident.values.get("by") == "family"
    if len(lines) == 1 and lines[0][0].agent_id == incident.agent_id and not is_on_family:
        line = [record for record in lines[0] if record.version <= incident.version]
        length = 2
        while length < min(len(line), RECORDS_MAX):
            yield [_Excerpt(line, len(line) - length)], paths, True
            length += max(1, length // 2)
        if line:
            longest = [_Excerpt(line, max(0, len(line) - RECORDS_MAX))]
            yield longest, paths, True
            yield longest, _WHOLE_STATE, False
        return
    earlier = [[record for record in line if record.time_us <= incident.started_us] for line in lines]
    for chosen in (earlier, lines):
        if 0 < sum(map(len, chosen)) <= RECORDS_MAX:
            yield [_Excerpt(line) for line in chosen if line], paths, False


def _paths_read(rule: Rule, incident: Incident) -> Sequence[Tokens]:
    if named := getattr(rule, "named", None):
        return [path for variable, path in named.values() if variable in ("state", "previous")]
    if rule.kind in _STATELESS_KINDS and "steps" not in incident.values:
        return []
    return rule.reads or _WHOLE_STATE


def _is_it(alert: Alert, incident: Incident, is_exact: bool) -> bool:
    if (alert.rule, alert.agent_id) != (incident.rule, incident.agent_id):
        return False
    # A rule's own summary may be the same whatever happened, so the finding is compared too.
    words = alert.summary, jsontext.loads(alert.values).get("finding")
    return not is_exact or words == (incident.summary, incident.values.get("finding"))


def _expectation(alert: Alert) -> Fields:
    return {"alert": alert.rule, "agent": alert.agent_id, "version": alert.version} | _present(
        path=alert.path
    )


def _test(incident: Incident, rule: Rule, excerpts: list[_Excerpt], paths: Sequence[Tokens]) -> Fields:
    start_us = min(records[first].time_us for records, first in excerpts)
    end_us = max(records[-1].time_us for records, _ in excerpts)
    wait_us = rule.identity.for_us + (SETTLE_US if rule.group_rule else 0)
    if rule.timed:
        # A timer runs on arrival times, which are not stored. So there is some time to spare.
        wait_us += max(0, incident.started_us - end_us) + SETTLE_US
    return {
        "name": f"{incident.rule} on {incident.agent_id or 'several agents'}",
        "only": incident.rule,
        "agents": [_agent(each, paths, start_us, is_alone=len(excerpts) == 1) for each in excerpts],
        **_present(wait=wait_us and _duration(wait_us)),
        "expect": [],
    }


def _agent(excerpt: _Excerpt, paths: Sequence[Tokens], start_us: int, is_alone: bool) -> Fields:
    records, first = excerpt
    head, record = chain.replay(records[: first + 1]), records[first]
    family, state = Family.of(record.agent_id, record.ext), prune(head.state, paths)
    agent = {"id": record.agent_id} | _present(
        type=record.agent_type,
        tags=record.tags,
        family=family.depth and family.root,
        depth=family.depth,
        start=record.time_us > start_us and _duration(record.time_us - start_us),
    )
    agent |= {"initial": state} if state != {} else {}
    agent |= _present(first=_meaning(record, is_alone))
    steps = []
    for record in records[first + 1 :]:
        before, after_us = state, max(0, record.time_us - head.time_us)
        head = chain.advance(head, record)
        state = prune(head.state, paths)
        kind = record.kind if record.kind in STEP_KINDS and record.kind != "mutate" else ""
        steps.append(
            {"after": _duration(after_us)}
            | _present(kind=kind)
            | _meaning(record, is_alone)
            | _change(before, state)
        )
    agent |= _present(steps=steps)
    return agent | _present(literal="$version" in jsontext.dumps(agent))


def _meaning(record: Record, is_alone: bool) -> Fields:
    causes, run = [_cause(each) for each in causes_of(record)], run_of(record.ext)
    is_node = GRAPH_STEP in record.ext and record.intent
    meaning = _present(
        **{"node" if is_node else "intent": record.intent},
        cause=causes[0] if len(causes) == 1 else causes,
        run=run and run.status and _present(id=run.id, status=run.status, error=run.error),
        unlogged=record.ext.get(UNLOGGED),
    )
    if is_alone:
        return meaning
    return meaning | _present(
        ext={name: text for name, text in record.ext.items() if not name.startswith("statelog.")},
        parents=dict(record.parents),
        clock=record.clock,
        resources=record.anchor and record.anchor.resources,
    )


def _cause(call: StoredCall) -> Fields:
    fields = {"kind": call.kind} | _present(name=call.name, id=call.id, stage=call.stage, key=call.key)
    fields |= {name: parsed(text) for name, text in (("input", call.input), ("output", call.output)) if text}
    return fields | _present(error=call.error, usage=call.usage and call.usage.known())


def _change(before: Json, after: Json) -> Fields:
    """The step's `set` and `remove`, or its whole `state` where those would not give the same."""
    written, removed = {}, []
    for op in diff_ops(before, after):
        if op.op == "remove":
            removed.append(op.path)
        else:
            written[op.path] = pointer.lookup(after, pointer.parse(op.path))
    with suppress(InvalidInput):
        editor = Editor(before)
        for path, value in written.items():
            editor.put(pointer.parse(path), value)
        for path in removed:
            editor.remove(pointer.parse(path))
        if pointer.MISSING not in written.values() and jsontext.same(editor.state, after):
            return _present(set=written, remove=removed)
    return {"state": after}


def _checked_text(incident: Incident, test: Fields, rules: RuleSet, rules_file: str | None) -> str:
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.width, yaml.default_flow_style = 2**20, None
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.indent(mapping=2, sequence=4, offset=2)
    # A trip through JSON leaves no value shared, which YAML would write as an alias.
    yaml.dump(jsontext.loads(jsontext.dumps(_present(rules=rules_file, tests=[test]))), stream)
    text = f"# From the alert {incident.id}. It holds what the agents logged.\n{stream.getvalue()}"
    try:
        written = parse(text.encode(), "the test", None, TEST_FILE_SCALE).fields("tests", optional=["rules"])
        problems = run_test(written["tests"].items()[0], rules).problems
    except RulesError as error:
        problems = [str(error)]
    if problems:
        raise InvalidInput(f"This incident cannot be written as a test: {problems[0]}")
    return text


def _duration(duration_us: int) -> str:
    return f"{duration_us // SECOND_US}.{duration_us % SECOND_US:06}".rstrip("0").rstrip(".") + "s"


def _present(**fields: Any) -> Fields:
    return {name: value for name, value in fields.items() if value}
