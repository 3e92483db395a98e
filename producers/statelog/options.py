"""How a Log delivers its records, and how one agent is logged."""

import os
import sys
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, get_args

from statelog_schemas import times
from statelog_schemas.api.leases import LEASE_SECONDS_MAX, LEASE_SECONDS_MIN
from statelog_schemas.errors import InvalidInput

Durability = Literal["process", "fsync", "delivered"]
WhenFull = Literal["raise", "block"]
WhenUnanswered = Literal["refuse_guarded", "allow", "refuse"]
Resume = Literal["auto", "require", "never"]
Metadata = Mapping[str, Any] | Callable[[], Mapping[str, Any]]
Migrations = Mapping[int, Callable[[Any], Any]]


JOURNAL_BYTES_MIN = 64 * 1024


def check_choice(name: str, value: str, choices: Any) -> None:
    """Raise InvalidInput unless the value is one of those in a Literal type."""
    if value not in get_args(choices):
        raise InvalidInput(f"{name} must be one of {', '.join(map(repr, get_args(choices)))}, not {value!r}.")


def secret_marks(secrets: Collection[str]) -> tuple[str, ...]:
    """The `secrets=` of a call, which may also be a single string."""
    return (secrets,) if isinstance(secrets, str) else tuple(secrets)


@dataclass(frozen=True, kw_only=True)
class DeliveryOptions:
    """The keywords of Log() that concern the journal and the server."""

    url: str | None
    token: str | None = field(repr=False)
    durability: Durability
    delivery_timeout_seconds: float
    journal_bytes_max: int
    when_full: WhenFull
    history_versions: int
    resume_timeout_seconds: float
    close_timeout_seconds: float
    when_unanswered: WhenUnanswered = "refuse_guarded"
    verdict_timeout_seconds: float = 5.0

    def __post_init__(self) -> None:
        check_choice("durability", self.durability, Durability)
        check_choice("when_full", self.when_full, WhenFull)
        check_choice("when_unanswered", self.when_unanswered, WhenUnanswered)
        if not (isinstance(self.verdict_timeout_seconds, int | float) and self.verdict_timeout_seconds > 0):
            raise InvalidInput("verdict_timeout_seconds must be a number above 0.")
        if self.when_unanswered == "refuse" and not self.url:
            raise InvalidInput('when_unanswered="refuse" needs the url of a server, or no guard would pass.')
        if self.journal_bytes_max < JOURNAL_BYTES_MIN or self.history_versions < 0:
            raise InvalidInput(
                f"journal_bytes_max must be at least {JOURNAL_BYTES_MIN}, and history_versions at least 0."
            )


@dataclass(frozen=True)
class Checkpoints:
    """When a record should also carry the whole state. This adds no versions.

    `every` counts records, `interval` is seconds or a duration such as "5m" and is checked when a
    record is written, and `intents` lists the intents that always get one.
    """

    every: int | None = None
    interval: float | str | timedelta | None = None
    intents: Collection[str] = ()
    _interval_us: float = field(init=False, repr=False, default=float("inf"))

    def __post_init__(self) -> None:
        span = self.interval.total_seconds() if isinstance(self.interval, timedelta) else self.interval
        if span is not None:
            span_us = times.parse_duration(span) if isinstance(span, str) else span * 1e6
            object.__setattr__(self, "_interval_us", span_us)
        if isinstance(self.intents, str):
            object.__setattr__(self, "intents", (self.intents,))
        if self._interval_us <= 0 or (self.every is not None and self.every < 1):
            raise InvalidInput("The count and the interval of checkpoints must be above zero.")

    def reason(self, intent: str, records: int, elapsed_us: int) -> str:
        """Why an anchor is due, this long after the last one, or "". Negative time is a clock set back."""
        if intent in self.intents:
            return "intent"
        if self.every is not None and records >= self.every:
            return "count"
        # After a clock was set back, nobody knows how much time has passed.
        is_due = elapsed_us >= self._interval_us or (elapsed_us < 0 and self.interval is not None)
        return "time" if is_due else ""


@dataclass(frozen=True)
class Lease:
    """The terms of `exclusive=`.

    A holder that dies or freezes holds up the others for `seconds`. One that lives renews the lease by
    itself. A writer that has waited `wait_seconds` for its turn raises AgentBusy.
    """

    seconds: float = 10.0
    wait_seconds: float = 300.0

    def __post_init__(self) -> None:
        are_numbers = all(isinstance(each, int | float) for each in (self.seconds, self.wait_seconds))
        if not (
            are_numbers and LEASE_SECONDS_MIN <= self.seconds <= LEASE_SECONDS_MAX and self.wait_seconds >= 0
        ):
            raise InvalidInput(
                f"A lease lasts from {LEASE_SECONDS_MIN:g} to {LEASE_SECONDS_MAX:g} seconds, "
                "and the wait for it is a number of seconds from 0 to math.inf."
            )


Exclusive = bool | Lease


@dataclass(frozen=True, kw_only=True)
class AgentOptions:
    """The keywords of Log.agent(), which a fork inherits."""

    type: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)
    state_type: Any = None
    validate: Callable[[Any], object] | None = None
    secrets: Collection[str] = ()
    # For an adapter's agent. Nothing resumes from its logged state, so wide masking can do it no harm.
    is_mirror: bool = False
    schema_version: int | None = None
    migrations: Migrations = field(default_factory=dict)
    checkpoints: Checkpoints | None = None
    metadata: Metadata = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.type, *self.tags, *self.tags.values())):
            raise InvalidInput("An agent's type, and the names and values of its tags, must be strings.")
        if self.schema_version is None and self.migrations:
            object.__setattr__(self, "schema_version", max(self.migrations) + 1)
        if not 0 <= (self.schema_version or 0) < 2**63:
            raise InvalidInput("A schema version is a whole number, from 0 up.")


def resource_use() -> dict[str, Any]:
    """What this process uses, for an anchor's metadata."""
    use: dict[str, Any] = {"pid": os.getpid(), "cpu_seconds": round(time.process_time(), 3)}
    if sys.platform == "linux" and (statm := Path("/proc/self/statm")).exists():
        use["memory_bytes"] = int(statm.read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    elif sys.platform == "darwin":
        import resource

        use["memory_peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return use
