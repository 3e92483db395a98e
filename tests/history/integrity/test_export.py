import gzip
import io
import subprocess
import sys

import pytest

from statelog.history.integrity import verify_export
from statelog_schemas.errors import BrokenChain, UnknownAgent
from statelog_schemas.proofs import exports
from statelog_schemas.proofs.audit import PlacedRecord
from statelog_schemas.proofs.notes import BadProof, Signer
from statelog_schemas.record import encode_record
from tests.support.audited import counting
from tests.support.chains import Chain
from tests.support.stores import put, tamper


@pytest.fixture
def exported(log, tmp_path):
    log.chain = counting("loan-17", 4, anchors=[2])
    put(log.store, log.chain, counting("someone-else", 2), counting("z", 1))
    log.path = tmp_path / "loan.statelog"
    assert log.export("loan-17", log.path).ok
    return log


def check(log, data):
    return exports.check_export(io.BytesIO(data).read, log.public_key())


def with_records(log, records):
    """The export's own header and proofs, around other records."""
    data = log.path.read_bytes()
    start = data.index(encode_record(log.chain.records[0])) - 21
    header = exports.Header("", b"", "")
    _, *frames = exports.write_export(header, [], [PlacedRecord((-1, n), r) for n, r in enumerate(records)])
    return data[:start] + b"".join(frames)


def test_an_export_verifies_with_only_the_sdk(exported):
    script = """
import sys
for name in ("chdb", "clickhouse_connect", "fastapi", "faust",
             "statelog_history", "statelog_sinks", "urllib3"):
    sys.modules[name] = None
from statelog_server.cli import build
build()(["verify-export", *sys.argv[1:]])
"""
    arguments = [exported.path, "--key", str(exported.public_key())]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "OK: 5 records" in done.stdout
    data = exported.path.read_bytes()
    assert list(exports.read_records(io.BytesIO(data).read)) == exported.chain.records
    assert b"someone-else" not in data


def test_no_byte_that_matters_can_change_unnoticed(exported):
    data, key = exported.path.read_bytes(), exported.public_key()
    for at in range(len(data)):
        changed = data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
        try:
            result = exports.check_export(io.BytesIO(changed).read, key)
        except BadProof:
            continue
        # A record's place in the log is the store's word alone.
        if result.ok:
            assert list(exports.read_records(io.BytesIO(changed).read)) == exported.chain.records
            assert result.agent_id == "loan-17"


def test_a_cut_extended_or_rebuilt_history_fails(exported):
    records = list(exported.chain.records)
    assert check(exported, with_records(exported, records)).ok
    forgeries = {
        "version 4 and later are gone": records[:-1],
        "Version 0 of agent 'loan-17' is missing": records[2:],
        "does not cover": exported.chain.add({"n": 5}).records,
        "not the record that was sealed": counting("loan-17", 4, writer="forger").records,
        "does not belong here": Chain("other", {}).records,
    }
    for why, forged in forgeries.items():
        assert why in check(exported, with_records(exported, forged)).problems[0].message


def test_what_is_no_export_is_refused_without_reading_on(exported):
    data = exported.path.read_bytes()
    refusals = {
        "unpack it first": gzip.compress(bytes(50_000_000), 1),
        "past its limit": exports.MAGIC + b"R\xff\xff\xff\xff" + bytes(1_000_000),
        "ends early": data[:-1],
        "follows its end": data + bytes(1_000_000),
        "does not hold leaf": data.replace(b'"loan-17"', b'"loan-18"'),
    }
    for why, bad in refusals.items():
        file = io.BytesIO(bad)
        with pytest.raises(BadProof, match=why):
            exports.check_export(file.read, exported.public_key())
        assert file.tell() <= len(data) + 1
    with pytest.raises(BadProof, match="not among those"):
        verify_export(exported.path, Signer("other", bytes(32)).public)


def test_an_export_proves_itself_consistent_with_the_auditors_seal(exported):
    key, kept = exported.public_key(), exported.latest_seal()
    put(exported.store, exported.chain.add({"n": 5}))
    exported.export("loan-17", exported.path)
    assert "no proof that leads" in verify_export(exported.path, key, seal=kept).problems[0].message
    exported.export("loan-17", exported.path, seal=kept)
    result = verify_export(exported.path, key, seal=kept)
    assert (result.ok, result.last_version, result.earlier_seal_version) == (True, 5, 4)


def test_branches_are_exported_too(exported):
    branch = exported.chain.branch(1).add({"n": 20})
    put(exported.store, branch)
    assert [p.kind for p in exported.export("loan-17", exported.path).problems] == ["divergence"]
    exported.resolve("loan-17", "w2")
    result = exported.export("loan-17", exported.path)
    assert (result.ok, result.records, result.resolved_divergences, result.last_version) == (True, 7, 1, 3)


def test_an_unknown_or_edited_agent_is_not_exported(exported):
    with pytest.raises(UnknownAgent):
        exported.export("nobody", exported.path)
    tamper(exported.store, "ALTER TABLE records UPDATE kind = 'odd' WHERE version = 3")
    with pytest.raises(BrokenChain, match="Version 3"):
        exported.export("loan-17", exported.path)
