"""Input that would take all memory or time is refused, in a process that may use neither."""

import gzip
import subprocess
import sys

import pytest

from statelog_schemas.record import MUTATION

MEMORY_BYTES_MAX = 700_000_000
CPU_SECONDS_MAX = 20

READER = f"""
import resource, sys
from pathlib import Path
from statelog import StatelogError, masking
from statelog_processors.rules.loader import load_rules
from statelog_schemas import record
from statelog_schemas.state import ops
from statelog_server.ingest.importing.importer import Builder, Options

resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_BYTES_MAX}, {MEMORY_BYTES_MAX}))
resource.setrlimit(resource.RLIMIT_CPU, ({CPU_SECONDS_MAX}, {CPU_SECONDS_MAX}))
path = Path(sys.argv[2])
try:
    {{
        "record": lambda: record.decode_record(path.read_bytes()),
        "value": lambda: ops.parse_value(path.read_text()),
        "rules": lambda: load_rules(path),
        "import": lambda: Builder(Options(masking.Secrets([])), id, print).read(path.open("rb"), "file", "s"),
    }}[sys.argv[1]]()
except StatelogError as error:
    print(error)
"""

HUGE = b"\xfe\xff\xff\xff\xff\xff\xff\xff\x7f"
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 35))


def unpacking_to_gigabytes(piece):
    return gzip.compress(piece * (2**24 // len(piece))) * 200


def nested_sub_agents():
    opening = b'{"schema_version": "ATIF-v1.7", "subagent_trajectories": ['
    return opening * 400 + b"]}" * 400


@pytest.mark.parametrize(
    ("reader", "content", "words"),
    [
        ("record", lambda: MUTATION.header + b"\x02" + HUGE, "damaged"),
        ("record", lambda: MUTATION.header + b"\x02\x02a" + bytes(15) + HUGE + bytes(10**6), "damaged"),
        ("record", lambda: bytes(65 * 2**20), "limit"),
        ("value", lambda: b"[" * 10**6, "Not JSON"),
        ("value", lambda: b"[" * 500 + b"]" * 500, "too deeply"),
        ("rules", ALIASES.encode, "too many values"),
        ("rules", lambda: b"rules: " + b"[" * 10**5, "nested more than"),
        ("rules", lambda: b"#" * 10**7, "larger than"),
        ("rules", lambda: b"rules: [{alert: A, invariant: '" + b"(" * 10**5 + b"'}]", "too long"),
        ("import", lambda: b"[" * 10**6, "too deeply"),
        ("import", lambda: b'{"state": ' + b"[" * 200 + b"]" * 200 + b"}", "nested more than 100"),
        ("import", lambda: b'{"state": "' + b"x" * 20_000_000 + b'"}', "limit"),
        ("import", lambda: unpacking_to_gigabytes(b" "), "unpack it first"),
        ("import", lambda: unpacking_to_gigabytes(b"\n"), "unpack it first"),
        ("import", lambda: unpacking_to_gigabytes(b"{}\n"), "unpack it first"),
        ("import", lambda: gzip.compress(b"[\n") + unpacking_to_gigabytes(b"[],"), "unpack it first"),
        ("import", lambda: b"\x07\xff\xff\xff\n\x12", "cut short"),
        ("import", lambda: b"\0\0\0\2\n\0\xff\xff\xff\xff\x12", "over the limit"),
        ("import", lambda: b"\n\x02\x12\x00" * 5_000_000, "more than 2,000,000 values"),
        ("import", lambda: gzip.compress(b"\n\x12") + unpacking_to_gigabytes(b"\0"), "unpack it first"),
        ("import", nested_sub_agents, "nested more than 20"),
        ("import", lambda: b'{"role": "user", "content": "' + b"x" * 20_000_000 + b'"}', "limit"),
        ("import", lambda: b'{"role": "user", "content": ' + b"[" * 900 + b"]" * 900 + b"}", "nested more"),
    ],
)
def test_a_bomb_is_refused(tmp_path, reader, content, words):
    (tmp_path / "bomb").write_bytes(content())
    done = subprocess.run(
        [sys.executable, "-c", READER, reader, tmp_path / "bomb"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert words in done.stdout
