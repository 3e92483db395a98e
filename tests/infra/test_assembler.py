import hashlib
import random
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from statelog_infra.assembler import Assembler, Bookmark
from statelog_schemas.limits import MIB, TOPIC_LIMIT_BYTES_MIN
from statelog_schemas.messages.parts import MessagePart, encode_part, split

LIFETIME_MS = 1000


def attempt(message, name):
    """A part for each byte."""
    digest, label = hashlib.sha256(message).digest(), bytes([name]) * 16
    return [
        MessagePart(label, digest, index, len(message), LIFETIME_MS, bytes([byte]))
        for index, byte in enumerate(message)
    ]


def read(assembler, log, start, end):
    """What is whole and what is broken, each with its offset."""
    whole = []
    for offset, (time_ms, part) in list(enumerate(log))[start:end]:
        if found := assembler.add(offset, time_ms, b"key", encode_part(part)):
            whole.append((offset, found))
    return whole, {(each.offset, each.reason) for each in assembler.take_broken()}


@st.composite
def logs(draw):
    """Senders that overlap, repeat parts, stall and die. The last one comes after all others are due."""
    senders = [
        attempt(message, name)[: draw(st.integers(1, 8))]
        for name, message in enumerate(draw(st.lists(st.binary(min_size=2, max_size=5), max_size=6)))
    ]
    log, time_ms = [], 0
    while senders := [each for each in senders if each]:
        time_ms += draw(st.sampled_from([0, 1, 1, 300]))
        log.append((time_ms, draw(st.sampled_from(senders)).pop(0)))
    return [*log, (time_ms + 2 * LIFETIME_MS, attempt(b"z", 99)[0])]


@given(logs(), st.data())
def test_a_reader_that_restarts_at_a_bookmark_finds_what_a_steady_one_does(log, data):
    wanted_whole, wanted_broken = read(Assembler(), log, 0, len(log))
    reached = data.draw(st.integers(1, len(log)))
    done = data.draw(st.integers(0, reached))
    first = Assembler()
    whole, broken = read(first, log, 0, reached)
    saved = first.bookmark(done, log[reached - 1][0])
    mark = Bookmark.committed(saved.offset, saved.metadata)
    later_whole, later_broken = read(Assembler(mark.offset), log, mark.parts_from, len(log))
    assert [each for each in whole if each[0] < done] + later_whole == wanted_whole
    # An attempt that a later one has made good may be reported after a restart, and a late tail may not be.
    lost = {offset for offset, _ in wanted_broken if log[offset][1].index == 0}
    assert lost <= {offset for offset, _ in broken | later_broken}


def test_parts_may_come_twice_and_out_of_order():
    parts = attempt(b"hello", 1)
    log = [(0, parts[index]) for index in (4, 0, 0, 2, 1, 4, 3, 3, 0)] + [(5000, attempt(b"z", 2)[0])]
    assert read(Assembler(), log, 0, len(log)) == ([(6, b"hello"), (9, b"z")], set())


def test_each_kind_of_broken_message_is_reported_once_at_its_first_part():
    late, altered, replaced = attempt(b"abc", 1), attempt(b"de", 2), attempt(b"fg", 3)
    altered[1] = altered[1]._replace(data=b"!")
    parts = [late[0], late[1], *altered, replaced[0], *attempt(b"fg", 4), late[0]._replace(index=7)]
    assembler, log = Assembler(), [(0, part) for part in parts]
    assert read(assembler, log, 0, len(log)) == (
        [(6, b"fg")],
        {
            (2, "The parts of a message do not match its digest."),
            (7, "A part is damaged. No message has a part 8 of 3."),
        },
    )
    for _ in range(2):
        assembler.report_overdue(LIFETIME_MS + 1)
    assembler.advance(8, LIFETIME_MS + 1)
    [broken] = assembler.take_broken()
    assert (broken.offset, broken.reason) == (0, "Only 2 of a message's 3 parts arrived in time.")
    assert assembler.bookmark(9, LIFETIME_MS + 1) == (9, 9)


def test_a_reader_whose_own_clock_runs_fast_loses_nothing():
    assembler, (one, two) = Assembler(), map(encode_part, attempt(b"ab", 1))
    assembler.add(0, 0, None, one)
    assembler.report_overdue(10**12)
    assert assembler.add(1, 5, None, two) == b"ab"


def test_parts_fit_the_smallest_topic_and_make_the_message():
    message, key = random.Random(1).randbytes(3 * MIB), b"k" * 512
    parts = [encode_part(part) for part in split(message, key)]
    assert max(map(len, parts)) + len(key) < TOPIC_LIMIT_BYTES_MIN * 0.99
    assembler = Assembler()
    assert [assembler.add(0, 0, key, part) for part in parts] == [None, None, None, message]


def test_parts_that_never_complete_take_little_memory():
    script = """
import os, resource
from statelog_infra.assembler import Assembler
from statelog_schemas.messages.parts import MessagePart, encode_part
resource.setrlimit(resource.RLIMIT_DATA, (100_000_000, 100_000_000))
assembler = Assembler()
for offset in range(300):
    part = MessagePart(os.urandom(16), bytes(32), offset % 100, 1000, 1000, bytes(900_000))
    assembler.add(offset, 0, None, encode_part(part))
for index in range(100):
    assembler.add(300 + index, 0, None, encode_part(part._replace(attempt=bytes(16), index=index)))
assembler.advance(400, 1001)
print(*sorted({each.reason for each in assembler.take_broken()}), sep="|")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip().split("|") == [
        "Only 1 of a message's 1,000 parts arrived in time.",
        "The parts make more than 68,157,440 bytes.",
    ], done.stderr
