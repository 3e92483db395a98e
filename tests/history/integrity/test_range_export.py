"""Exports of a range of versions."""

import io
from dataclasses import asdict, replace

import pytest

from statelog.history.integrity import verify_export
from statelog_history.integrity.keys import Keys
from statelog_schemas.errors import BrokenChain, InvalidInput, UnknownAgent, UnknownVersion
from statelog_schemas.proofs import exports
from statelog_schemas.proofs.audit import PlacedRecord
from statelog_schemas.proofs.notes import BadProof
from statelog_schemas.proofs.ranges import OpeningField, RangeAudit
from statelog_schemas.proofs.seals import Leaf, LeafKind, LeafRole
from statelog_schemas.record import record_hash
from statelog_schemas.state import jsontext
from tests.support.audited import counting
from tests.support.chains import Chain
from tests.support.stores import put, tamper


def diary(last=9, name="Kim"):
    """Each version has a note that the next one replaces. The anchors are at 0 and 5."""
    chain = Chain("diary", {"name": name, "note": "note-0", "seen": []})
    for version in range(1, last + 1):
        state = {"name": name, "note": f"note-{version}", "seen": list(range(version))}
        chain.add(state, anchor_reason="size" * (version == 5), clock={"peer": 1} if version == 1 else {})
    return chain


@pytest.fixture
def kept(log, tmp_path):
    log.chain, log.path = diary(), tmp_path / "range.statelog"
    put(log.store, log.chain, counting("someone-else", 1))
    return log.seal()


def held(log):
    return list(exports.read_records(io.BytesIO(log.path.read_bytes()).read))


def forged(log, records, first, last, earlier=None):
    """What a check gives for these records, with true leaves and a header that fits them."""
    keys, seal = Keys.load(log.folder / "keys", create=False), log.auditor.tree.seal
    with log.auditor.tree.reading() as tree:
        proven = tree.proven_leaves(keys.subject("diary"), seal.size)
        proof = tree.consistency_proof(earlier.size, seal.size) if earlier else []
    audit = RangeAudit("diary", first, last, [Leaf.decode(each.leaf) for each in proven], records)
    said = asdict(audit.disclosure) if audit.disclosure else {"first": first, "last": last}
    header = exports.Header(
        "diary", keys.salt("diary"), seal.text, earlier.size if earlier else 0, proof, said
    )
    data = b"".join(exports.write_export(header, proven, [PlacedRecord((0, 0), each) for each in records]))
    return exports.check_export(io.BytesIO(data).read, keys.signer.public, earlier)


def test_a_range_holds_only_what_its_proof_needs_and_says_what_that_is(log, kept):
    key = log.public_key()
    # The range, and then the versions in the file.
    for first, last, start in [(0, 2, 0), (2, 3, 0), (3, 6, 3), (5, 5, 5), (7, 8, 5), (9, 9, 5)]:
        log.export("diary", log.path, first=first, last=last)
        result = verify_export(log.path, key)
        assert (result.problems, result.first_version, result.last_version) == ([], first, last)
        assert result.opening_state == (log.chain.states[first - 1] if first else None)
        assert held(log) == log.chain.records[start : last + 1]
        assert (result.disclosure.held_from, result.disclosure.held_to) == (start, last)

    shown = log.export("diary", log.path, first=3, last=6).disclosure
    data = log.path.read_bytes()
    assert [n for n in range(10) if f"note-{n}".encode() in data] == [2, 3, 4, 5, 6]
    fields = [OpeningField("/note", 8, True), OpeningField("/name", 5, False), OpeningField("/seen", 5, True)]
    assert (shown.opening_fields, shown.other_agents) == (fields, ["peer"])
    assert "never changes: /name (5 bytes)." in shown.sentences()[1]

    # The leaves that the exports added upset neither later seals nor any check.
    size = log.latest_seal().size
    assert log.export("diary", log.path, last=6).seal_size == size
    put(log.store, log.chain.add({}))
    assert log.export("diary", log.path, first=9).last_version == 10
    assert log.export("diary", log.path, seal=kept).earlier_seal_version == 9
    result = log.verify(seal=kept, key=key)
    assert (result.problems, result.unsealed_records) == ([], 0)


def test_an_auditors_seal_is_reached_through_later_records(log, kept):
    key = log.public_key()
    log.export("diary", log.path, first=2, last=3, seal=kept)
    result = verify_export(log.path, key, seal=kept)
    assert (result.problems, result.earlier_seal_version, held(log)) == ([], 3, log.chain.records[2:])
    assert any("Versions 4 to 9 in full" in each for each in result.disclosure.sentences())

    # A seal that was made after an export of the range needs none of them.
    log.export("diary", log.path, first=2, last=3)
    later = log.latest_seal()
    assert log.export("diary", log.path, first=2, last=3, seal=later).earlier_seal_version == 3
    assert held(log)[-1].version == 3

    put(log.store, log.chain.add({"n": 10}).add({"n": 11}))
    assert log.export("diary", log.path, first=8, seal=kept).earlier_seal_version == 9
    beyond = log.export("diary", log.path, first=11, seal=kept)
    assert (beyond.ok, beyond.earlier_seal_version) == (True, None)


def test_tampering_and_false_opening_states_are_caught(log, kept):
    records, false = log.chain.records, diary(name="Lee").records
    log.export("diary", log.path, first=6, last=7)
    assert forged(log, records[5:8], 6, 7).ok
    state = log.chain.states[5] | {"name": "Lee"}
    anchor = records[5].anchor._replace(state=jsontext.dumps(state), state_hash=jsontext.state_hash(state))
    edited = replace(records[5], anchor=anchor)
    forgeries = [
        ("does not match its hash", [records[5], replace(records[6], intent="x"), records[7]]),
        ("does not match its hash", [edited, *records[6:8]]),
        ("does not follow", [replace(edited, hash=record_hash(edited)), *records[6:8]]),
        ("not the record that was sealed", false[5:8]),
        ("no anchor", records[6:8]),
        ("Version 6 of agent 'diary' is missing", [records[5], records[7]]),
        ("Version 7 of agent 'diary' is missing", records[5:7]),
        ("No leaf holds version 8", records[5:9]),
        ("does not belong", counting("other", 7, anchors=[5]).records[5:]),
    ]
    for why, given in forgeries:
        result = forged(log, given, 6, 7)
        assert why in result.problems[0].message and result.opening_state is None


def test_the_key_holder_cannot_pass_off_another_range_against_the_auditors_seal(log, kept):
    false, subject = diary(name="Lee").records, Keys.load(log.folder / "keys", create=False).subject("diary")
    log.auditor.tree.append([Leaf(LeafKind.HEAD, subject, 7, false[7].hash, 1, LeafRole.MAIN)], {})
    assert "lacks the later records" in forged(log, false[5:8], 6, 7, kept).problems[0].message
    log.auditor.tree.append([Leaf(LeafKind.HEAD, subject, 9, false[9].hash, 1, LeafRole.ORDERED)], {})
    assert [each.kind for each in forged(log, false[5:], 6, 7, kept).problems] == ["displaced"]


def test_no_byte_of_a_range_that_matters_can_change_unnoticed(log, kept):
    true = log.export("diary", log.path, first=4, last=5)
    data, key = log.path.read_bytes(), log.public_key()
    for at in range(len(data)):
        changed = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        try:
            result = exports.check_export(io.BytesIO(changed).read, key)
        except BadProof:
            continue
        if result.ok:
            assert (result.opening_state, result.disclosure) == (true.opening_state, true.disclosure)
            assert list(exports.read_records(io.BytesIO(changed).read)) == log.chain.records[4:6]


def test_a_range_follows_the_main_line_and_retention(log, kept):
    branch = log.chain.branch(7).add({"n": 80})
    put(log.store, branch)
    assert log.export("diary", log.path, first=6, last=7).ok
    with pytest.raises(BrokenChain, match="no resolve"):
        log.export("diary", log.path, first=6, last=8)
    log.resolve("diary", "w2")
    assert log.export("diary", log.path, first=8, last=8).ok and held(log)[-1] == branch.records[8]
    against = log.export("diary", log.path, first=8, last=8, seal=kept)
    assert [each.kind for each in against.problems + against.notices] == ["displaced", "resolve"]

    log.expire("1h ago")
    assert log.export("diary", log.path, last=6).opening_state == log.chain.states[4]
    with pytest.raises(UnknownVersion, match="has expired"):
        log.export("diary", log.path, first=4)
    assert log.problems() == []


def test_a_doubtful_range_is_refused_and_seals_nothing(log, kept):
    with pytest.raises(InvalidInput, match="comes after"):
        log.export("diary", log.path, first=3, last=2)
    with pytest.raises(InvalidInput, match="first"):
        log.export("diary", log.path, first=-1)
    with pytest.raises(UnknownVersion, match="versions 0 to 9"):
        log.export("diary", log.path, last=10)
    with pytest.raises(UnknownAgent):
        log.export("nobody", log.path, first=0)
    tamper(log.store, "ALTER TABLE records DELETE WHERE agent_id = 'diary'")
    put(log.store, diary(name="Lee"))
    with pytest.raises(BrokenChain, match="not the record that was sealed"):
        log.export("diary", log.path, first=2, last=3)
    assert log.latest_seal() == kept and not log.path.exists()
