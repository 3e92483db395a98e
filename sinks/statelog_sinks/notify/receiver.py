"""What all kinds of receiver have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from statelog_schemas.messages.alerts import Alert
from statelog_sinks.notify.endpoint import Endpoint


@dataclass(frozen=True, kw_only=True)
class Timing:
    request_timeout_seconds: float = 10
    retry_seconds_min: float = 0.5
    retry_seconds_max: float = 60
    alertmanager_resend_seconds: float = 60
    # Alertmanager tells nobody of an alert that resolves within its group_wait, by default 30 seconds.
    alertmanager_firing_seconds_min: float = 45
    webhook_group_seconds: float = 0.5
    slack_group_seconds_min: float = 5
    slack_group_seconds_max: float = 60


@dataclass(frozen=True, kw_only=True)
class Pace:
    """How much a receiver is sent, and how often. A group is the alerts of one rule with one status."""

    batch_alerts_max: int
    batch_bytes_max: int
    # The wait after a group's message, which doubles for as long as the group keeps sending.
    group_seconds_min: float = 0
    group_seconds_max: float = 0
    message_seconds_min: float = 0
    firing_seconds_min: float = 0
    resend_seconds: float | None = None


class Receiver(ABC):
    kind: ClassVar[str]
    endpoint: Endpoint
    pace: Pace

    @abstractmethod
    def render(self, message_id: str, alerts: Sequence[Alert], now_us: int) -> tuple[bytes, dict[str, str]]:
        """The body and the extra headers of one message."""


def clip(text: str, length_max: int) -> str:
    return text if len(text) <= length_max else text[: length_max - 1] + "…"
