"""Rules about what agents do to each other."""

from statelog_processors.rules.base import Rule

KINDS: tuple[type[Rule], ...] = ()
STANDING_RULES = b""
