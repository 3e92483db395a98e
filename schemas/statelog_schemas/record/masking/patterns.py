"""Patterns for personal data and keys in text, and the pseudonyms that can take a match's place."""

import base64
import hmac
import re
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import unquote

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.masking.stretches import Stretch

KEY_BYTES_MIN = 16
# How much of a text's end is searched for a match that has begun.
TAIL_LENGTH_MAX = 320

Finder = Callable[[str], Iterable[tuple[int, int]]]


@dataclass(frozen=True)
class Detector:
    """Finds one kind of text to hide, such as `Detector("ticket", r"T-[0-9]{6}")`.

    `find` is a regular expression, or a function that gives the start and the end of each match in a text.
    It must give the same answer each time. If it raises, the record is refused with InvalidInput.
    `length_max` is the length of the longest match. So many characters of streamed text are held back.
    `normalise` makes the spellings of one value equal, so that they get one pseudonym.
    """

    name: str
    find: str | re.Pattern[str] | Finder
    length_max: int = 100
    normalise: Callable[[str], str] = str

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch("[a-z][a-z0-9_]{0,31}", self.name)):
            raise InvalidInput(
                f"A detector's name is a word of up to 32 characters from a-z, 0-9 and _, not {self.name!r}."
            )
        if isinstance(self.find, str):
            try:
                object.__setattr__(self, "find", re.compile(self.find))
            except re.error as error:
                raise InvalidInput(f"The pattern {self.name!r} is no regular expression: {error}.") from None
        if not (isinstance(self.find, re.Pattern) or callable(self.find)):
            raise InvalidInput(f"The detector {self.name!r} needs a regular expression or a function.")
        if type(self.length_max) is not int or self.length_max < 1:
            raise InvalidInput(f"The length_max of the detector {self.name!r} is a whole number, from 1 up.")

    def matches(self, text: str) -> list[tuple[int, int, str]]:
        """Each one's start, its end, and its normal form."""
        try:
            places = self.find(text) if callable(self.find) else _places(re.compile(self.find), text)
            found = [(start, end, self.normalise(text[start:end])) for start, end in places if start != end]
        except Exception as error:
            # The error's own message may quote the text.
            raise InvalidInput(f"The detector {self.name!r} failed with {type(error).__name__}.") from error
        if found and not all(0 <= start < end <= len(text) for start, end, _ in found):
            raise InvalidInput(f"The detector {self.name!r} gave a match that lies outside the text.")
        return found

    def may_begin_at(self, text: str) -> int:
        """The earliest place at which a match could start that further text would complete or lengthen."""
        return max(0, len(text) - self.length_max)

    def begun_at(self, text: str) -> int:
        """Where the text ends in what is clearly the first part of a match, or else its length."""
        return len(text)


@dataclass(frozen=True, kw_only=True)
class _BuiltIn(Detector):
    # All that a match can consist of.
    characters: str
    # Matches the first part of a match, at the end of a text.
    beginning: re.Pattern[str]

    def may_begin_at(self, text: str) -> int:
        tail = text[-TAIL_LENGTH_MAX:]
        return len(text) - len(tail[len(tail.rstrip(self.characters)) :].lstrip())

    def begun_at(self, text: str) -> int:
        found = self.beginning.search(text, max(0, len(text) - TAIL_LENGTH_MAX))
        return found.start() if found else len(text)


def _places(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, int]]:
    return (each.span() for each in pattern.finditer(text))


_LETTERS = string.ascii_letters + "".join(filter(str.isalpha, map(chr, range(0xC0, 0x250))))
_ALNUM = "A-Za-z0-9\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f"
# An address starts where a word does. In quoted text, that may be after an escape such as \n.
_LOCAL_PART = rf"(?:(?<![{_ALNUM}._%+\\-])|(?<=\\[nrt])|(?<=\\)(?![nrt]))[{_ALNUM}._%+-]++@"
_DOMAIN = rf"(?:[{_ALNUM}-]{{1,63}}+\.){{1,8}}[A-Za-z]{{2,24}}"
_EMAIL = re.compile(_LOCAL_PART + _DOMAIN)
_EMAIL_IN_URL = re.compile(
    rf"(?:(?<![\w.%+-])|(?<=%[0-9A-Fa-f]{{2}}))(?:[\w.+-]|%2[Bb]){{1,64}}+%40{_DOMAIN}", re.ASCII
)

# Web pages keep a card's groups together with spaces that do not break.
_CARD_GAPS = " \u00a0\u202f-"
_CARD_START = r"[2-6](?:(?<![0-9A-Za-z].)|(?<=\\[nrt].))(?<![0-9]\..)"
_CARD = re.compile(
    rf"{_CARD_START}[0-9]{{3}}(?:[0-9]{{9,15}}|([{_CARD_GAPS}])"
    r"(?:[0-9]{4}\1[0-9]{4}\1[0-9]{4}|[0-9]{6}\1[0-9]{4,5}))(?![0-9A-Za-z])"
)

_KEY_PREFIXES = (
    "sk-", "sk_live_", "sk_test_", "rk_live_", "whsec_", "ghp_", "gho_", "ghs_", "ghu_", "ghr_",
    "github_pat_", "glpat-", "xoxb-", "xoxp-", "xapp-", "AIza", "hf_", "gsk_", "slt_", "AKIA", "ASIA", "eyJ",
)  # fmt: skip
_KEY_START = r"(?:(?<![A-Za-z0-9_-])|(?<=\\[nrt]))"
_LONG_KEY = "|".join(each for each in _KEY_PREFIXES if each not in ("AKIA", "ASIA", "eyJ"))
_PROVIDER_KEY = re.compile(
    rf"{_KEY_START}(?:(?:{_LONG_KEY})(?=[a-z_-]*+[A-Z0-9])[\w-]{{20,}}+|A[KS]IA[A-Z0-9]{{16}}\b"
    r"|eyJ[\w-]{8,}+\.eyJ[\w-]*+(?:\.[\w-]*+)?)"
    r"|(?<=hooks\.slack\.com/services/)T\w++/\w++/\w++"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:[^-]|-(?!----))*+(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?",
    re.ASCII,
)


def _emails(text: str) -> Iterator[tuple[int, int]]:
    if "@" in text:
        yield from _places(_EMAIL, text)
    if "%40" in text:
        yield from _places(_EMAIL_IN_URL, text)


def _plain_address(address: str) -> str:
    return (address if "@" in address else unquote(address)).lower()


def _cards(text: str) -> Iterator[tuple[int, int]]:
    position = 0
    while found := _CARD.search(text, position):
        # The last digit of a card's number is a check on the others, by Luhn's formula.
        digits = [*map(int, reversed(_digits(found[0])))]
        is_card = (sum(digits[::2]) + sum(sum(divmod(2 * each, 10)) for each in digits[1::2])) % 10 == 0
        if is_card:
            yield found.span()
        position = found.end() if is_card else found.start() + 1


def _digits(text: str) -> str:
    return "".join(filter(str.isdigit, text))


def _provider_keys(text: str) -> Iterable[tuple[int, int]]:
    is_likely = any(map(text.__contains__, ("PRIVATE KEY", "hooks.slack.", *_KEY_PREFIXES)))
    return _places(_PROVIDER_KEY, text) if is_likely else ()


BUILT_IN: dict[str, Detector] = {
    "email": _BuiltIn(
        "email",
        _emails,
        normalise=_plain_address,
        characters=_LETTERS + string.digits + "._%+-@",
        beginning=re.compile(rf"{_LOCAL_PART}[{_ALNUM}.-]*+\Z"),
    ),
    "card": _BuiltIn(
        "card",
        _cards,
        normalise=_digits,
        characters=string.digits + _CARD_GAPS,
        beginning=re.compile(
            rf"{_CARD_START}[0-9]{{3}}[{_CARD_GAPS}]?[0-9]{{3}}(?:[{_CARD_GAPS}]?[0-9]){{0,11}}[{_CARD_GAPS}]?\Z"
        ),
    ),
    "provider_key": _BuiltIn(
        "provider_key",
        _provider_keys,
        characters=string.ascii_letters + string.digits + "._-",
        beginning=re.compile(rf"{_KEY_START}(?:{'|'.join(_KEY_PREFIXES)})[\w.-]++\Z", re.ASCII),
    ),
}


class Patterns:
    """What to look for in text. A match of `masked` becomes a marker, and one of `pseudonyms` a pseudonym."""

    def __init__(
        self,
        masked: Iterable[str | Detector] = (),
        pseudonyms: Iterable[str | Detector] = (),
        key: str | bytes | None = None,
    ) -> None:
        named = _detectors(pseudonyms)
        if key is not None and not named:
            raise InvalidInput("A pseudonym key was given, but no pattern whose matches get pseudonyms.")
        secret = _key_bytes(key) if named else b""
        # Each with its key, if it has one. Of two that find the same text, the first counts.
        self._keys = [*((each, secret) for each in named), *((each, b"") for each in _detectors(masked))]
        self.detectors = [each for each, _ in self._keys]

    def __bool__(self) -> bool:
        return bool(self.detectors)

    def find(self, text: str) -> Iterator[Stretch]:
        for detector, key in self._keys:
            for start, end, value in detector.matches(text):
                name = detector.name
                yield Stretch(start, end, _pseudonym(name, value, key) if key else f"[masked {name}]")


def pseudonym(pattern: str | Detector, value: str, key: str | bytes) -> str:
    """What the log has in the place of this value, such as "[email:mfrggzdfmztwq2lk]", to search for.

    It depends on nothing but the pattern's name, the value's normal form and the key.
    """
    [detector] = _detectors([pattern])
    if not isinstance(value, str):
        raise InvalidInput(f"A pseudonym stands for a string, not for {type(value).__name__}.")
    found = detector.matches(value)
    if len(found) != 1 and isinstance(detector, _BuiltIn):
        raise InvalidInput(f"The value is not one match of the pattern {detector.name!r}.")
    # A detector of the user's own may need the words around a value to find it.
    normal = found[0][2] if len(found) == 1 else detector.normalise(value)
    return _pseudonym(detector.name, normal, _key_bytes(key))


def _pseudonym(name: str, value: str, key: bytes) -> str:
    digest = hmac.digest(key, f"{name}:{value}".encode(errors="surrogatepass"), "sha256")
    return f"[{name}:{base64.b32encode(digest[:10]).decode().lower()}]"


def _key_bytes(key: str | bytes | None) -> bytes:
    raw = key.encode(errors="surrogateescape") if isinstance(key, str) else key
    if not isinstance(raw, bytes) or len(raw) < KEY_BYTES_MIN:
        raise InvalidInput(
            f"Pseudonyms need a key of at least {KEY_BYTES_MIN} bytes. `openssl rand -hex 32` makes one."
        )
    return raw


def _detectors(given: Iterable[str | Detector]) -> list[Detector]:
    listed = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for each in listed:
        if not (isinstance(each, Detector) or (isinstance(each, str) and each in BUILT_IN)):
            raise InvalidInput(
                f"There is no pattern {each!r}. Those built in are {', '.join(BUILT_IN)}. "
                "One of your own needs a name and a regular expression."
            )
    return [BUILT_IN[each] if isinstance(each, str) else each for each in listed]
