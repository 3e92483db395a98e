"""The server's secrets: the key that signs seals, and the key that hashes agent ids."""

import hashlib
import hmac
import json
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from statelog_history.integrity.files import write_text
from statelog_schemas.errors import SetupError
from statelog_schemas.proofs.notes import Signer, from_base64, to_base64
from statelog_schemas.proofs.seals import subject_of

SECRET_FILE = "secret.json"


@dataclass(frozen=True)
class Keys:
    signer: Signer
    id_key: bytes = field(repr=False)

    @classmethod
    def load(cls, folder: Path, *, create: bool) -> "Keys":
        path = folder / SECRET_FILE
        if create and not path.exists():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            id_key = secrets.token_bytes(32)
            fresh = {
                "name": _name_for(id_key),
                "ed25519_seed": to_base64(secrets.token_bytes(32)),
                "id_key": to_base64(id_key),
            }
            write_text(path, json.dumps(fresh, indent=2) + "\n", mode=0o600)
        try:
            stored = json.loads(path.read_bytes())
            signer = Signer(stored["name"], from_base64(stored["ed25519_seed"]))
            return cls(signer, from_base64(stored["id_key"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SetupError(
                f"The keys in {path} cannot be read ({type(error).__name__}). Restore them from a backup."
            ) from None

    @property
    def id_key_fits(self) -> bool:
        """False if the key that hashes ids was replaced. The shorter names of release 0.1 cannot tell."""
        name, expected = self.signer.public.name, _name_for(self.id_key)
        return name == expected or len(name) != len(expected)

    def salt(self, agent_id: str) -> bytes:
        return hmac.digest(self.id_key, agent_id.encode(), "sha256")

    def subject(self, agent_id: str) -> bytes:
        return subject_of(agent_id, self.salt(agent_id))


def _name_for(id_key: bytes) -> str:
    """The log's name is a part of its public key, so whoever holds that has also fixed the id key."""
    return f"statelog/{hashlib.sha256(b'statelog/name/1' + id_key).hexdigest()[:32]}"
