"""Whatever a file of a known format holds, an import gives records or problems, and never a traceback."""

import io
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from statelog_schemas.record.masking import Secrets
from statelog_server.ingest.importing.formats import Format
from statelog_server.ingest.importing.importer import Builder, Options
from tests.fuzz.test_fuzz import ODD_VALUES, damaged
from tests.server.importing import samples
from tests.server.importing.reading import Imported, lines

SPAN = {"traceId": "1" * 32, "spanId": "2" * 16, "startTimeUnixNano": "1772355600000000000"}
SPAN["attributes"] = [{"key": "gen_ai.operation.name", "value": {"stringValue": "chat"}}]
FILES = (
    samples.GROWING | samples.DOCUMENTS | {"otlp": {"resourceSpans": [{"scopeSpans": [{"spans": [SPAN]}]}]}}
)
# For each format. A larger number tries more of the variations, and finally all of them.
TRIES = 150


def places(value, path=()):
    yield path
    if type(value) in (dict, list):
        for key in value if type(value) is dict else range(len(value)):
            yield from places(value[key], (*path, key))


def with_value(value, path, other):
    if not path:
        return other
    copy = value.copy()
    copy[path[0]] = with_value(value[path[0]], path[1:], other)
    return copy


def results(content, chosen=None):
    found = []
    Builder(Options(Secrets(["password"]), chosen), found.append, found.append, Imported()).read(
        io.BytesIO(content), "f", "s"
    )
    return found


@pytest.mark.parametrize("name", FILES)
def test_one_odd_value(name):
    file = FILES[name]
    assert not any(type(each) is str for each in results(json.dumps(file).encode()))
    changes = [(path, odd) for path in places(file) for odd in [*ODD_VALUES, [{}], [[]], 10**30]]
    for path, odd in random.Random(1).sample(changes, min(TRIES, len(changes))):
        assert results(json.dumps(with_value(file, path, odd)).encode()), (path, odd)


@pytest.mark.parametrize("name", samples.GROWING)
def test_events_that_are_missing_repeated_or_out_of_order(name):
    chance, items = random.Random(1), samples.GROWING[name]
    for _ in range(15):
        shuffled = [items[0], *chance.choices(items, k=len(items))]
        # The part that was imported first must stay a beginning of the whole.
        found = Imported(lines(shuffled[: chance.randrange(1, len(shuffled))]))
        found.add(lines(shuffled))
        assert found.add(lines(shuffled)) == 0


@pytest.mark.parametrize("chosen", Format)
def test_a_file_of_another_format(chosen):
    for file in FILES.values():
        assert results(json.dumps(file).encode(), chosen)


@settings(max_examples=150)
@given(damaged([lines(samples.CODEX), b"\0\0\0\4\n\2\x12\0", b"\n\2\x12\0"], st.binary(max_size=2)))
def test_damaged_bytes(content):
    assert results(content)
