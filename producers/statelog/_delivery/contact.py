"""What a Log last saw of the place that its records go to, so that nothing waits for one that is down."""

from dataclasses import dataclass


@dataclass
class Contact:
    """Whoever has had an answer, or has waited for one in vain, sets this."""

    is_down: bool = False
