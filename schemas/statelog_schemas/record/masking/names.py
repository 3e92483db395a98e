"""Which names stand for secrets, in any of their usual spellings."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Literal

# "marked": the user or the defaults list this very name. "sure": it is a usual name for a secret.
# "maybe": it is one if its value looks like a credential, as with "token".
Secrecy = Literal["marked", "sure", "maybe", ""]

NAME_LENGTH_MAX = 80
# Each usual name holds one of these, so text without them needs no closer look.
STEMS = ("key", "token", "secret", "pass", "pwd", "authorization", "credential", "cookie", "jwt")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These are matched against a name's words, in lower case and joined by spaces.
_SURE = re.compile(
    r"(?:(?:pass ?(?:word|wd|phrase)|(?:\b|client|app|api)secret|credential"
    r"|(?:api|secret|private|access|signing|encryption|master|subscription|pseudonym|\bauth|\bssh) ?key"
    r"|(?:access|refresh|auth|api|bearer|security|\bid|\bbot|private|secret) ?token)s?"
    r"|(?:^|proxy |http |x )authorization|^(?:set |http )?cookies?|(?:db|smtp|mysql|admin|user) (?:pass|pwd))"
    r"(?: value| string| confirm| confirmation| base| old| new| prod| production| staging| dev| test| live)?$"
)
_MAYBE = re.compile(
    r"(?:token|jwt|^pwd|^pass|(?:openai|anthropic|stripe|license|account|app|service|role) key)$"
)
# Tokens that page through results, that a language model reads, or that only tell requests apart.
_HARMLESS = re.compile(
    r"(?:page|paging|pagination|next|prev|previous|continuation|cursor|sync|resume|delta|start|end|stop|first"
    r"|last|per|max|min|num|input|output|eos|bos|pad|unk|sep|cls|mask|special|cancel|cancellation|progress"
    r"|idempotency|request|client) ?token$"
)
_IDENTIFIER = re.compile(r"(?:(?:[A-Z]?[a-z]{2,20}+|[A-Z]{2,20}+)[_.-]?|[_.-])++\d{0,2}")
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token) ")


class SecretNames:
    """`marked` and `exempt` are case-folded. Without `usual`, only the marked names are secrets."""

    def __init__(self, marked: Collection[str], usual: bool, exempt: Collection[str]) -> None:
        self.marked, self._usual, self._exempt = marked, usual, exempt
        known = STEMS if usual else ()
        self.stems = (*known, *sorted(name for name in marked if not any(map(name.__contains__, known))))
        self._cached = lru_cache(maxsize=4096)(self._secrecy)

    def secrecy(self, name: str) -> Secrecy:
        if len(name) > NAME_LENGTH_MAX:
            return "marked" if name.casefold() in self.marked else ""
        return self._cached(name)

    def _secrecy(self, name: str) -> Secrecy:
        if (folded := name.casefold()) in self.marked:
            return "marked"
        if not self._usual or folded in self._exempt:
            return ""
        words = " ".join(_WORD.findall(name)).lower()
        if _HARMLESS.search(words):
            return ""
        return "sure" if _SURE.search(words) else "maybe" if _MAYBE.search(words) else ""


def without_scheme(value: str) -> str:
    """The credential in a header's value, such as "Bearer abc"."""
    return value[found.end() :] if (found := _SCHEME.match(value)) else value


def looks_like_credential(value: str) -> bool:
    """Whether it is one word, and too long or too odd for a word of a language. A file's path is none."""
    word = without_scheme(value)
    if len(word) < 8 or " " in word or word.startswith("/"):
        return False
    return len(word) >= 20 or not word.isalpha()


def is_no_identifier(value: str) -> bool:
    """Whether it looks like a credential, and not like a name in a program, such as address_line_1."""
    return value != without_scheme(value) or (
        looks_like_credential(value) and not _IDENTIFIER.fullmatch(value)
    )
