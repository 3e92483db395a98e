"""Rules files: reading one, and noticing that it has changed."""

import fnmatch
import logging
import re
from pathlib import Path

from statelog_processors.core.alerting import PLACEHOLDER, SECOND_US, SHOWN_CHARACTERS_MAX, Identity
from statelog_processors.core.chain_alerts import NAMES as INTEGRITY_NAMES
from statelog_processors.core.rule import AgentFilter, Rule, RuleSet, digest
from statelog_processors.rules.actions import USUAL_LIMIT, Limit, give_action, read_limit
from statelog_processors.rules.kinds import (
    budgets,
    calls,
    checks,
    paths,
    queries,
    runaway,
    sharing,
    sizes,
    spikes,
    timing,
    waiting,
)
from statelog_processors.rules.limited.runner import (
    TIME_LIMIT_SECONDS,
    TIME_LIMIT_SECONDS_MAX,
    TIME_LIMIT_SECONDS_MIN,
)
from statelog_processors.rules.source import RulesError, Source, parse, read_file
from statelog_schemas.errors import InvalidInput
from statelog_schemas.prices import Prices

_CLASSES: tuple[type[Rule], ...] = (
    timing.Rate,
    spikes.Spike,
    timing.Stall,
    sizes.LargeDelta,
    sizes.Growth,
    runaway.Doubling,
    runaway.Spawning,
    calls.Loop,
    calls.RepeatedFailure,
    paths.FlipFlop,
    checks.Invariant,
    checks.EachCall,
    budgets.Budget,
    queries.ScheduledQuery,
    paths.Transitions,
    paths.References,
    paths.Immutable,
    paths.Monotonic,
    checks.Schema,
    checks.Python,
    timing.Crash,
    timing.FailedRun,
    timing.Unlogged,
    timing.ClockSkew,
    sharing.Conflicts,
    sharing.Drift,
    waiting.PingPong,
    waiting.Deadlock,
)
KINDS = {kind.kind: kind for kind in _CLASSES}

# What is in force without a rules file.
DEFAULT_RULES = b"defaults: true"
# A file gets these only if it asks for them.
_DEFAULTS = b"""
  - {alert: Spike, spike: {}, labels: {severity: warning}}
  - {alert: LargeDelta, large_delta: {}, labels: {severity: warning}}
  - {alert: Loop, loop: {repeats: 3}, labels: {severity: warning}}
  - {alert: RepeatedFailure, repeated_failure: {repeats: 4}, labels: {severity: warning}}
  - {alert: RunFailed, failed_run: {}, labels: {severity: warning}}
  - {alert: RunawayGrowth, doubling: {}, labels: {severity: warning}}
  - {alert: RunawaySpawning, spawning: {}, labels: {severity: warning}}
  - {alert: PingPong, ping_pong: {}, labels: {severity: warning}}
"""
# These stay on beside any file, unless it has a rule of the same name and kind.
_STANDING_RULES = b"""
  - {alert: Crash, crash: {}, labels: {severity: critical}}
  - {alert: Unlogged, unlogged: {}, labels: {severity: warning}}
  - {alert: ClockSkew, clock_skew: {}, labels: {severity: warning}}
  - {alert: Conflict, conflict: {}, labels: {severity: warning}}
  - {alert: ReplicaDrift, drift: {}, labels: {severity: critical}}
  - {alert: Deadlock, deadlock: {}, labels: {severity: critical}}
"""
# Files that were written for release 0.1 may have these names on rules of any kind.
_YIELDING_NAMES = ("Unlogged",)
_COMMON_FIELDS = (
    "agents",
    "for",
    "keep_firing_for",
    "summary",
    "labels",
    "annotations",
    "time_limit",
    "action",
    "action_limit",
)
_LABEL = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
NAME_CHARACTERS_MAX = 200

log = logging.getLogger(__name__)


def load_rules(path: Path | None, prices: Prices | None = None) -> RuleSet:
    """The rules in an operator's file, or the defaults. Imports the Python modules that it names."""
    if path is None:
        return parse_rules(DEFAULT_RULES)
    return parse_rules(read_file(path), str(path), path.parent, prices)


def parse_rules(
    content: bytes, file: str = "rules", folder: Path | None = None, prices: Prices | None = None
) -> RuleSet:
    """Without a `folder` the rules may name no file and no Python module, as befits a stranger's text."""
    whole = parse(content, file, folder)
    fields = whole.fields(optional=["rules", "defaults", "gap_grace", "time_limit", "action_limit"])
    if "rules" not in fields and "defaults" not in fields:
        raise whole.mistake('the field "rules" is missing')
    cpu_seconds = _time_limit(fields["time_limit"]) if "time_limit" in fields else TIME_LIMIT_SECONDS
    limit = read_limit(fields["action_limit"]) if "action_limit" in fields else USUAL_LIMIT
    standing, acting = _built_in(_STANDING_RULES), dict[str, Source]()
    defaults = _defaults(fields["defaults"], standing, limit, acting) if "defaults" in fields else {}
    rules: dict[str, Rule] = {}
    for source in fields["rules"].items() if "rules" in fields else ():
        rule = _rule(source, cpu_seconds, limit)
        name, rule.prices = rule.identity.name, prices or rule.prices
        rule.definition = source.written(content)
        if name in rules:
            raise source.mistake(f'two rules are named "{name}"')
        if name in acting:
            raise acting[name].mistake(f'the rule "{name}" below takes this one\'s place; give it the action')
        is_taken = name in standing and standing[name].kind != rule.kind and name not in _YIELDING_NAMES
        if name in INTEGRITY_NAMES or is_taken:
            raise source.mistake(f'"{name}" is the name of a built-in alert; choose another')
        rules[name] = rule
    ruleset = RuleSet(list((standing | defaults | rules).values()))
    if "gap_grace" in fields:
        ruleset.gap_grace_us = fields["gap_grace"].duration_us()
    return ruleset


def _built_in(content: bytes) -> dict[str, Rule]:
    rules = {}
    for source in parse(content, "", None).items():
        rule = _rule(source)
        rule.definition, rule.is_built_in = source.written(content), True
        rules[rule.identity.name] = rule
    return rules


def _defaults(
    source: Source, standing: dict[str, Rule], limit: Limit, acting: dict[str, Source]
) -> dict[str, Rule]:
    """The default rules that a file asks for, with `true`, or with `except` and `actions`.

    The name of each rule that gets an action goes into `acting`, with its place.
    """
    defaults = _built_in(_DEFAULTS)
    if not source.is_mapping:
        if type(wanted := source.json()) is not bool:
            raise source.mistake("expected true, false, or {except: [names]}")
        return defaults if wanted else {}
    if not (fields := source.fields(optional=["except", "actions"])):
        raise source.mistake('the field "except" or "actions" is missing')
    unwanted = fields["except"].items() if "except" in fields else []
    for item in unwanted:
        if item.text() in standing or item.text() in INTEGRITY_NAMES:
            raise item.mistake(f'"{item.text()}" is always on, and cannot be switched off')
    names = {item.choice(defaults, "default rule") for item in unwanted}
    for key, action in fields["actions"].pairs() if "actions" in fields else ():
        if key.text() in INTEGRITY_NAMES:
            raise key.mistake(f'"{key.text()}" is about the log itself, and can only alert')
        if (name := key.choice(defaults | standing, "default rule")) in names:
            raise key.mistake(f'"{name}" is switched off by "except", and so can take no action')
        give_action((defaults | standing)[name], action.within(f'rule "{name}"'), limit)
        acting[name] = key
    return {name: rule for name, rule in defaults.items() if name not in names}


def _rule(source: Source, cpu_seconds: float = TIME_LIMIT_SECONDS, limit: Limit = USUAL_LIMIT) -> Rule:
    named = [value for key, value in source.pairs() if key.text() == "alert"]
    source = source.within(f'rule "{named[0].text()[:80]}"') if named else source
    fields = source.fields("alert", optional=[*_COMMON_FIELDS, *KINDS])
    name = fields["alert"].text()
    if not (name.strip() and name.isprintable() and len(name) <= NAME_CHARACTERS_MAX):
        raise fields["alert"].mistake(f"a name is one line of at most {NAME_CHARACTERS_MAX} characters")
    kinds = [field for field in fields if field in KINDS]
    if not kinds:
        raise source.mistake(f"it needs one of: {', '.join(KINDS)}")
    if len(kinds) > 1:
        raise fields[kinds[1]].mistake(f'a rule has one kind, but this has "{kinds[0]}" and "{kinds[1]}"')
    settings = fields[kinds[0]]
    rule = KINDS[kinds[0]](settings)
    deciding = [rule.kind, rule.deciding or settings.json()]
    if "agents" in fields:
        if isinstance(rule, queries.ScheduledQuery):
            raise fields["agents"].mistake("a sql rule chooses its agents in its query")
        rule.scope = _scope(fields["agents"])
    rule.identity = identity = Identity(name, rule.kind, f"{name}#{digest(deciding)[:8]}")
    if "labels" in fields:
        identity.labels = _labels(fields["labels"])
    if "annotations" in fields:
        identity.annotations = _labels(fields["annotations"])
    # Prometheus has a rule's summary among its annotations, and so do many files.
    identity.summary = identity.annotations.get("summary", "")
    if "summary" in fields:
        identity.summary = _summary(fields["summary"], rule)
    if "for" in fields:
        identity.for_us = fields["for"].duration_us(zero=True)
    if "keep_firing_for" in fields:
        identity.keep_firing_us = fields["keep_firing_for"].duration_us(zero=True)
    if isinstance(rule, checks.ProgrammedRule):
        rule.cpu_seconds = _time_limit(fields["time_limit"]) if "time_limit" in fields else cpu_seconds
    elif "time_limit" in fields:
        raise fields["time_limit"].mistake("only invariant, call, schema and python rules have a time limit")
    if "action" in fields:
        give_action(
            rule, fields["action"], read_limit(fields["action_limit"]) if "action_limit" in fields else limit
        )
    if "action_limit" in fields and not identity.action.holds:
        raise fields["action_limit"].mistake("only a rule with the action pause or stop has such a limit")
    return rule


def _summary(source: Source, rule: Rule) -> str:
    summary = " ".join(source.text().split())
    if not 0 < len(summary) <= SHOWN_CHARACTERS_MAX:
        raise source.mistake(f"a summary has from 1 to {SHOWN_CHARACTERS_MAX} characters")
    try:
        for name in PLACEHOLDER.findall(summary):
            rule.show(name)
    except InvalidInput as error:
        raise source.mistake(str(error)) from None
    return summary


def _time_limit(source: Source) -> float:
    seconds = source.duration_us() / SECOND_US
    if not TIME_LIMIT_SECONDS_MIN <= seconds <= TIME_LIMIT_SECONDS_MAX:
        raise source.mistake(f"expected {TIME_LIMIT_SECONDS_MIN:g}s to {TIME_LIMIT_SECONDS_MAX:g}s")
    return seconds


def _labels(source: Source) -> dict[str, str]:
    for key, _ in source.pairs():
        if not _LABEL.fullmatch(key.text()):
            raise key.mistake("a name here has letters, digits and underscores, and starts with no digit")
    return source.texts()


def _scope(source: Source) -> AgentFilter:
    def options(choices: Source) -> frozenset[str]:
        if not choices.items():
            raise choices.mistake("expected a value or a list of them; as it is, no agent would match")
        return frozenset(item.text() for item in choices.items())

    fields = source.fields(optional=["type", "id", "tags"])
    tags = fields["tags"].pairs() if "tags" in fields else []
    return AgentFilter(
        types=options(fields["type"]) if "type" in fields else None,
        ids=re.compile("|".join(map(fnmatch.translate, options(fields["id"])))) if "id" in fields else None,
        tags={key.text(): options(value) for key, value in tags},
    )


class RulesFile:
    """The rules in force. A file that is wrong at the start raises; later, it leaves the old rules."""

    POLL_US = SECOND_US // 2

    def __init__(self, path: Path | None, prices: Prices | None = None) -> None:
        self._path, self._prices = path, prices
        self._tried = self._seen = read_file(path) if path else DEFAULT_RULES
        self._polled_us = 0
        self.rules = parse_rules(self._tried, str(path), path.parent if path else None, prices)
        # Why the file as it is now is not in force.
        self.error = ""
        # When the file last took the place of earlier rules, if it has.
        self.reloaded_us = 0

    def reload(self, now_us: int) -> bool:
        """True if `rules` is a new set."""
        if self._path is None or abs(now_us - self._polled_us) < self.POLL_US:
            return False
        self._polled_us = now_us
        try:
            content, before = read_file(self._path), self._seen
            self._seen = content
            # Half of a file that is being written can be valid, so it must read the same twice.
            if content == self._tried or content != before:
                return False
            self._tried = content
            self.rules = parse_rules(content, str(self._path), self._path.parent, self._prices)
        except RulesError as error:
            if not self._path.exists():
                self._tried = b""
            if str(error) != self.error:
                log.error("%s. The previous rules stay in force.", str(error).rstrip("."))
            self.error = str(error)
            return False
        self.error, self.reloaded_us = "", now_us
        log.info("Loaded %d rules from %s.", len(self.rules.rules), self._path)
        return True
