"""Warns once when a state holds what looks like a secret, and the Log leaves it unmasked."""

import logging
import re
from functools import lru_cache

from statelog_schemas.record import Record
from statelog_schemas.record.masking import WideMasker, WideSecrets
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.diff import diff_ops
from statelog_schemas.state.jsontext import Json

# A closer look takes as long as masking would. After so many that found nothing, only some are taken.
LOOKS_IN_FULL = 100
LOOK_EVERY = 64

_ENDINGS = r"(?i:key|ken|ret|ord|swd|als)"
# The end of a key that may be a secret's name, in JSON or in JSON that has become text.
_HINT = re.compile(rf'":(?:(?<={_ENDINGS}":)|(?<={_ENDINGS}\\":))')

logger = logging.getLogger("statelog")


class SecretWatch:
    """One for each Log. It is on the path of every mutation, so it must cost next to nothing."""

    def __init__(self, secrets: WideSecrets) -> None:
        self.has_warned = False
        self._names, self._looks = secrets.names, 0
        self._is_suspect = lru_cache(maxsize=1024)(self._has_secret_name)

    def look(self, record: Record, state: Json, secrets: WideSecrets) -> None:
        if not record.version:
            self._look_closer(record.agent_id, "", state, secrets)
        for _, path, _, new in record.ops:
            if self._is_suspect(path) or ('":' in new and _HINT.search(new)):
                self._looks += 1
                if new and (self._looks <= LOOKS_IN_FULL or not self._looks % LOOK_EVERY):
                    self._look_closer(record.agent_id, path, jsontext.loads(new), secrets)

    def _has_secret_name(self, path: str) -> bool:
        return self._names.secrecy(path.rpartition("/")[2]) in ("sure", "maybe")

    def _look_closer(self, agent_id: str, path: str, value: Json, secrets: WideSecrets) -> None:
        if tokens := pointer.parse(path):
            path, value = pointer.join(tokens[:-1]), {tokens[-1]: value}
        masked = WideMasker(secrets.with_marks((), in_state=True)).state(value)
        if masked is not value and not self.has_warned and (ops := diff_ops(value, masked, path)):
            self.has_warned = True
            logger.warning(
                "Agent %r seems to have a secret at %r, and it was logged as it is. Mark it with secrets=, "
                "or pass wide_masking=True to the Log. wide_masking=False turns this warning off.",
                agent_id,
                ops[0].path,
            )
