"""The key by which this server vouches, to the sinks, for who delivered a record through Kafka."""

import hashlib
import secrets
from pathlib import Path

from statelog_history.integrity.files import write_text
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.vouching import publish_vouching_key

KEY_FILE = "vouching.key"


def vouching_key(data: Path, store: Store) -> bytes:
    """It is kept in the data folder too, so that a store that is filled anew from the topic gets it again."""
    if not (path := data / KEY_FILE).exists():
        write_text(path, secrets.token_hex(32) + "\n", mode=0o600)
    key = hashlib.sha256(path.read_bytes().strip()).digest()
    publish_vouching_key(store.engine, key)
    return key
