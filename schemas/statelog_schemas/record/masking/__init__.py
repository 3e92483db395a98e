"""Keeping secrets and personal data out of the log. docs/adopt/secrets.md says what is masked, and where.

Start with `marked.py`, which masks the names and paths that are marked. `wide.py` goes on from there, into
other spellings and into text.
"""

from statelog_schemas.record.masking.marked import (
    DEFAULT_SECRETS,
    REMEMBERED_LENGTH_MIN,
    REMEMBERED_MAX,
    Masker,
    Secrets,
)
from statelog_schemas.record.masking.memory import SecretMemories, SecretMemory
from statelog_schemas.record.masking.patterns import Detector, Patterns, pseudonym
from statelog_schemas.record.masking.stretches import MASKED_TEXT
from statelog_schemas.record.masking.wide import WideMasker, WideSecrets, masker_for

__all__ = [
    "DEFAULT_SECRETS", "MASKED_TEXT", "REMEMBERED_LENGTH_MIN", "REMEMBERED_MAX", "Detector", "Masker",
    "Patterns", "SecretMemories", "SecretMemory", "Secrets", "WideMasker", "WideSecrets", "masker_for",
    "pseudonym",
]  # fmt: skip
