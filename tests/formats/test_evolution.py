"""A later release can add a field to any schema, and still open what earlier ones stored."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import statelog_schemas
from statelog_schemas.record.framing import AvroFormat
from tests.support.server import environment

PACKAGE = Path(statelog_schemas.__file__).parent
SAMPLE = Path(__file__).with_name("1")
NAMES = sorted(path.stem for path in (PACKAGE / "avro").glob("*.avsc"))

LATER_PROGRAM = """
import sys, statelog
from pathlib import Path
from statelog_schemas.record import MUTATION, decode_record, record_hash
from statelog_schemas.record.framing import AvroFormat, confluent_framed, split_batch

sample, journal = map(Path, sys.argv[1:])
topics = {
    "mutation": "mutations", "alert": "alerts", "dead_letter": "dead-letters", "group": "groups",
    "snapshot": "snapshots", "summary": "summaries",
}
for name, topic in topics.items():
    form = AvroFormat(name)
    for old in split_batch((sample / f"{topic}.batch").read_bytes()):
        fields = form.read(old)
        assert not old.startswith(form.header) and fields["region"] == "none"
        new = form.write(fields | {"region": "north"})
        assert form.read(confluent_framed(old, 7)) == fields == form.read(form.upgraded(old))
        assert form.read(confluent_framed(new, 8)) == fields | {"region": "north"} == form.read(new)
        if name == "mutation":
            record = decode_record(old)
            assert (record.region, record.hash) == ("none", record_hash(record))

# The journal then holds both forms, and the chain runs through them.
with statelog.Log(journal=journal) as log:
    log.agent("east").record({"stock": {"bolts": 1}})
with statelog.Log(journal=journal) as log:
    east = log.agent("east")
    east.undo()
    print(east.version, east.state["stock"])
"""


@pytest.mark.parametrize("name", NAMES)
def test_todays_schema_is_kept_among_the_released_ones(name):
    form = AvroFormat(name)
    assert next(iter(form.released)) == form.header, f"Add {name}-N.avsc to avro/released."


def test_a_release_with_one_more_field_in_each_schema_opens_the_first_ones_data(tmp_path):
    later = shutil.copytree(PACKAGE, tmp_path / "later/statelog_schemas")
    for name in NAMES:
        schema = json.loads((file := later / f"avro/{name}.avsc").read_text())
        schema["fields"].append({"name": "region", "type": "string", "default": "none"})
        file.write_text(json.dumps(schema))
    model, last_field = later / "record/model.py", "\n    hash: bytes = ZERO_HASH\n"
    model.write_text(model.read_text().replace(last_field, f'{last_field}    region: str = "none"\n'))
    shutil.copy(SAMPLE / "journal.db", tmp_path)

    command = [sys.executable, "-c", LATER_PROGRAM, SAMPLE, tmp_path]
    done = subprocess.run(
        command, env=environment(PYTHONPATH=str(later.parent)), capture_output=True, text=True
    )
    assert done.stdout == "6 {'bolts': 7}\n", done.stderr
