"""Text signed with Ed25519, in the signed-note format of C2SP (c2sp.org/signed-note)."""

import base64
import hashlib
import re
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from statelog_schemas.errors import InvalidInput

SIGNATURES_MAX = 100

_ED25519 = b"\x01"
_KEY = re.compile(r"([^\s+]+)\+([0-9a-f]{8})\+([A-Za-z0-9+/]{44})")
_SIGNATURE = re.compile(r"— ([^\s+]+) ((?:[A-Za-z0-9+/]{4})+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\ud800-\udfff]")


class BadProof(InvalidInput):
    """A seal, a receipt or an export is malformed, or is not vouched for by the key."""


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


@dataclass(frozen=True)
class PublicKey:
    """Its text is `name+id+key`, as Go's note package and transparency-log witnesses write it."""

    name: str
    raw: bytes

    @classmethod
    def parse(cls, text: str) -> "PublicKey":
        if match := _KEY.fullmatch(text.strip()):
            key = cls(match[1], from_base64(match[3])[1:])
            if str(key) == match[0]:
                return key
        raise BadProof("This is not a public key. One is a single line: NAME+8 hex digits+44 characters.")

    @property
    def id(self) -> bytes:
        return hashlib.sha256(self.name.encode() + b"\n" + _ED25519 + self.raw).digest()[:4]

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{to_base64(_ED25519 + self.raw)}"

    def open(self, note: str) -> str:
        """The text of a note that this key signed. Other signatures, such as witnesses', are ignored."""
        text, signatures = split_note(note)
        own = [signed[4:] for name, signed in signatures if (name, signed[:4]) == (self.name, self.id)]
        if not own:
            raise BadProof(f"The key {self.name}+{self.id.hex()} is not among those that signed this.")
        try:
            for signature in own:
                Ed25519PublicKey.from_public_bytes(self.raw).verify(signature, text.encode())
        except InvalidSignature:
            raise BadProof("The signature does not match: the text was changed after signing.") from None
        return text


class Signer:
    def __init__(self, name: str, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.public = PublicKey(name, self._key.public_key().public_bytes_raw())

    def sign(self, text: str) -> str:
        """The note for a text that ends in a newline and holds no other control character."""
        signature = self.public.id + self._key.sign(text.encode())
        return f"{text}\n— {self.public.name} {to_base64(signature)}\n"


def split_note(note: str) -> tuple[str, list[tuple[str, bytes]]]:
    """A note's text and its signatures, none of them checked.

    Mail and editors change line ends and the space around a file. What we sign never has any
    there, so undoing that cannot turn one signed text into another.
    """
    note = note.replace("\r\n", "\n").strip()
    text, blank, block = note.rpartition("\n\n")
    lines = [_SIGNATURE.fullmatch(line.rstrip()) for line in block.split("\n", SIGNATURES_MAX)]
    if not blank or not all(lines) or _CONTROL.search(note):
        raise BadProof("This is not a signed note: text, an empty line, then lines that start with '— '.")
    return text + "\n", [(line[1], from_base64(line[2])) for line in lines if line]
