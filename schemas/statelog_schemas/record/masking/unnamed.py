"""Finds the secrets in free text that have no name before them, such as the password in a URL.

Every expression here is bounded or possessive, so the time is linear in the text's length.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from statelog_schemas.record.masking.names import looks_like_credential


class _Form(NamedTuple):
    # Text without this cannot hold the form.
    stem: str
    # Matched against the text in lower case. Its first group is the secret.
    expression: re.Pattern[str]
    is_secret: Callable[[str], object] = bool


_WORD = r"""([^\s"'\\]++)"""
_USER_FLAG = r"""(?<= )(?:-u ?|--user )(?:\\{0,15}+["'])?"""
_FORMS = (
    # A password may hold a slash, but a port and a path are none.
    _Form(
        "://",
        re.compile(r"""://[^\s/:@"']{0,200}+:([^\s/"']{1,200}|(?![\d:/])[^\s"'@]{1,200}+(?<!/))@"""),
    ),
    _Form("://", re.compile(r"://((?=[a-z_-]{0,200}+\d)[\w-]{20,200}+)@")),
    _Form("bearer ", re.compile(r"bearer ([a-z0-9_~+/-](?:\.*+[a-z0-9_~+/-])*+=*+)"), looks_like_credential),
    _Form("sig", re.compile(r"sig(?:(?<=[?&;]sig)|(?<=[?&;-]sig)nature)=([\w%+/=-]{16,}+)")),
    _Form("curl ", re.compile(rf"""curl [^\n|;]{{0,300}}?{_USER_FLAG}[^\s:"']{{0,100}}+:{_WORD}""")),
    _Form("identified by ", re.compile(rf"""identified by \\{{0,15}}+["']{_WORD}""")),
)
STEMS = tuple(dict.fromkeys(form.stem for form in _FORMS))


def unnamed_secrets(text: str, lowered: str, stems: list[str]) -> Iterator[tuple[int, int]]:
    """Each one's start and end. `stems` are those that the text holds."""
    for stem, expression, is_secret in _FORMS:
        if stem in stems and (stem != "://" or "@" in text):
            for found in expression.finditer(lowered):
                if is_secret(text[found.start(1) : found.end(1)]):
                    yield found.span(1)
