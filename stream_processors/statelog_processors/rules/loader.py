"""Rules files: reading one, and noticing that it has changed."""

import fnmatch
import logging
import re
from pathlib import Path

from statelog_processors.core.alerting import SECOND_US, Identity
from statelog_processors.core.chain_alerts import NAMES as INTEGRITY_NAMES
from statelog_processors.core.rule import AgentFilter, Rule, RuleSet, digest
from statelog_processors.rules.kinds import calls, checks, paths, sharing, sizes, spikes, timing, waiting
from statelog_processors.rules.limited.runner import (
    TIME_LIMIT_SECONDS,
    TIME_LIMIT_SECONDS_MAX,
    TIME_LIMIT_SECONDS_MIN,
)
from statelog_processors.rules.source import RulesError, Source, parse, read_file

_CLASSES: tuple[type[Rule], ...] = (
    timing.Rate,
    spikes.Spike,
    timing.Stall,
    sizes.LargeDelta,
    sizes.Growth,
    calls.Loop,
    calls.RepeatedFailure,
    paths.FlipFlop,
    checks.Invariant,
    paths.Transitions,
    paths.References,
    paths.Immutable,
    paths.Monotonic,
    checks.Schema,
    checks.Python,
    timing.Crash,
    timing.Unlogged,
    timing.ClockSkew,
    sharing.Conflicts,
    sharing.Drift,
    waiting.PingPong,
    waiting.Deadlock,
)
KINDS = {kind.kind: kind for kind in _CLASSES}

DEFAULT_RULES = b"""
rules:
  - {alert: Spike, spike: {}, labels: {severity: warning}}
  - {alert: LargeDelta, large_delta: {}, labels: {severity: warning}}
  - {alert: Loop, loop: {repeats: 3}, labels: {severity: warning}}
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
_COMMON_FIELDS = ("agents", "for", "keep_firing_for", "labels", "annotations", "time_limit")
_LABEL = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
NAME_CHARACTERS_MAX = 200

log = logging.getLogger(__name__)


def load_rules(path: Path | None) -> RuleSet:
    """The rules in an operator's file, or the defaults. Imports the Python modules that it names."""
    if path is None:
        return parse_rules(DEFAULT_RULES)
    return parse_rules(read_file(path), str(path), path.parent)


def parse_rules(content: bytes, file: str = "rules", folder: Path | None = None) -> RuleSet:
    """Without a `folder` the rules may name no file and no Python module, as befits a stranger's text."""
    fields = parse(content, file, folder).fields("rules", optional=["gap_grace", "time_limit"])
    cpu_seconds = _time_limit(fields["time_limit"]) if "time_limit" in fields else TIME_LIMIT_SECONDS
    standing = {rule.identity.name: rule for rule in map(_rule, parse(_STANDING_RULES, "", None).items())}
    rules: dict[str, Rule] = {}
    for source in fields["rules"].items():
        rule = _rule(source, cpu_seconds)
        name = rule.identity.name
        if name in rules:
            raise source.mistake(f'two rules are named "{name}"')
        if name in INTEGRITY_NAMES or (name in standing and standing[name].kind != rule.kind):
            raise source.mistake(f'"{name}" is the name of a built-in alert; choose another')
        rules[name] = rule
    ruleset = RuleSet(list((standing | rules).values()))
    if "gap_grace" in fields:
        ruleset.gap_grace_us = fields["gap_grace"].duration_us()
    return ruleset


def _rule(source: Source, cpu_seconds: float = TIME_LIMIT_SECONDS) -> Rule:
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
    deciding = [rule.kind, getattr(rule, "schema", None) or settings.json()]
    if "agents" in fields:
        rule.scope = _scope(fields["agents"])
    rule.identity = identity = Identity(name, rule.kind, f"{name}#{digest(deciding)[:8]}")
    if "labels" in fields:
        identity.labels = _labels(fields["labels"])
    if "annotations" in fields:
        identity.annotations = _labels(fields["annotations"])
    if "for" in fields:
        identity.for_us = fields["for"].duration_us(zero=True)
    if "keep_firing_for" in fields:
        identity.keep_firing_us = fields["keep_firing_for"].duration_us(zero=True)
    if isinstance(rule, checks.ProgrammedRule):
        rule.cpu_seconds = _time_limit(fields["time_limit"]) if "time_limit" in fields else cpu_seconds
    elif "time_limit" in fields:
        raise fields["time_limit"].mistake("only invariant, schema and python rules have a time limit")
    return rule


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

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._tried = self._seen = read_file(path) if path else DEFAULT_RULES
        self._polled_us = 0
        self.rules = parse_rules(self._tried, str(path), path.parent if path else None)
        # Why the file as it is now is not in force.
        self.error = ""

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
            self.rules = parse_rules(content, str(self._path), self._path.parent)
        except RulesError as error:
            if not self._path.exists():
                self._tried = b""
            if str(error) != self.error:
                log.error("%s. The previous rules stay in force.", str(error).rstrip("."))
            self.error = str(error)
            return False
        self.error = ""
        log.info("Loaded %d rules from %s.", len(self.rules.rules), self._path)
        return True
