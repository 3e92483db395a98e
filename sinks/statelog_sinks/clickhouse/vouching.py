"""The keys by which servers vouch for principals. Sinks find them in the store, out of agents' reach."""

import re

from statelog_sinks.clickhouse.engine import Engine


def vouching_keys(engine: Engine) -> list[bytes]:
    stored = engine.rows("SELECT DISTINCT key FROM vouching_keys")
    return [bytes.fromhex(key) for (key,) in stored if re.fullmatch("[0-9a-f]{64}", key)]


def publish_vouching_key(engine: Engine, key: bytes) -> None:
    if key not in vouching_keys(engine):
        engine.insert("vouching_keys", ["key"], [[key.hex()]])
