"""Lining calls up, on runs that are drawn from a seed."""

import random
from itertools import pairwise

import pytest

from statelog_server.comparing.alignment import (
    ComparedCall,
    Fingerprint,
    align,
    common_subsequence,
    parting_of,
)

SEEDS = range(300)


def run_of(batches):
    """A call is (name, input, output). Batch n is begun at version 2n + 1, and ends at the next."""
    return [
        ComparedCall(
            "tool_call" if name else "llm_call",
            name,
            *(Fingerprint(text, text) for text in (given, output, "")),
            *(2 * number + 1, 2 * number + 2, number, None),
        )
        for number, batch in enumerate(batches)
        for name, given, output in batch
    ]


def drawn(chance):
    """Few names and values, so that equal calls abound. A call without a name is a model's blank reply."""

    def batch():
        count = chance.choice([0, 1, 1, 1, 2, 4])
        return [tuple(map(chance.choice, ("xyz", "12", "ab"))) for _ in range(count)] or [("", "", "")]

    return [batch() for _ in range(chance.randint(1, 12))]


def shuffled(batches, chance):
    return [chance.sample(batch, len(batch)) for batch in batches]


def compared(a, b):
    rows = align(run_of(a), run_of(b))
    return [row for row in rows if not row.is_same], parting_of(rows)


def longest_in_common(a, b):
    lengths = [0] * (len(b) + 1)
    for one in a:
        above, lengths = lengths, [0]
        for at, other in enumerate(b):
            lengths.append(above[at] + 1 if one == other is not None else max(above[at + 1], lengths[at]))
    return lengths[-1]


def test_the_common_subsequence_is_as_long_as_the_plain_table_says():
    for seed in SEEDS:
        chance = random.Random(seed)
        a, b = (chance.choices([1, 2, 3, None], k=chance.randint(0, 40)) for _ in "ab")
        pairs = common_subsequence(a, b)
        assert len(pairs) == longest_in_common(a, b), seed
        assert all(a[i] == b[j] is not None for i, j in pairs), seed
        assert all(i < k and j < m for (i, j), (k, m) in pairwise(pairs)), seed


def test_each_call_is_in_one_row_and_batches_keep_their_order():
    for seed in SEEDS:
        chance = random.Random(seed)
        a, b = run_of(drawn(chance)), run_of(drawn(chance))
        rows = align(a, b)
        for calls, placed in ((a, [row.a for row in rows if row.a]), (b, [row.b for row in rows if row.b])):
            assert sorted(map(id, placed)) == sorted(map(id, calls)), seed
            assert [call.batch for call in placed] == [call.batch for call in calls], seed
        assert (parting_of(rows) is None) == all(row.is_same for row in rows), seed


def test_the_order_within_a_batch_never_counts_even_against_calls_made_in_turn():
    for seed in SEEDS:
        chance = random.Random(seed)
        batches = drawn(chance)
        in_turn = [[call] for batch in shuffled(batches, chance) for call in batch]
        for a, b in ((batches, shuffled(batches, chance)), (batches, in_turn), (in_turn, batches)):
            assert compared(a, b) == ([], None), seed


@pytest.mark.parametrize(("part", "reason"), [(0, "name"), (1, "input"), (2, "output")])
def test_one_changed_call_is_the_one_difference_and_the_parting(part, reason):
    for seed in SEEDS:
        chance = random.Random(seed)
        a = drawn(chance)
        number = chance.randrange(len(a))
        call = ["only", "here", "once"]
        a[number] = [("only", "here", "once")]
        call[part] = "other"
        b = shuffled([*a[:number], [tuple(call)], *a[number + 1 :]], chance)
        [row], place = compared(a, b)
        version = 2 * number + 1 + (reason == "output")
        assert (row.differs, place[1:]) == ([reason], (reason, version, version)), seed


def test_the_rows_line_up_again_after_a_call_that_only_one_made():
    for seed in SEEDS:
        chance = random.Random(seed)
        a = drawn(chance)
        number = chance.randrange(len(a))
        b = shuffled([*a[:number], [("extra", "", "")], *a[number:]], chance)
        version = 2 * number + 1
        for runs, reason in (((a, b), "only_b"), ((b, a), "only_a")):
            [row], place = compared(*runs)
            assert ((row.a or row.b).name, place[1:]) == ("extra", (reason, version, version)), seed


def test_a_run_that_is_the_start_of_the_other_has_ended():
    for seed in SEEDS:
        a = drawn(chance := random.Random(seed))
        kept = chance.randrange(len(a))
        assert compared(a, a[:kept])[1][1:] == ("b_ended", 2 * kept + 1, None), seed
        assert compared(a[:kept], a)[1][1:] == ("a_ended", None, 2 * kept + 1), seed


def test_blank_replies_do_not_pull_a_tool_away_from_its_twin():
    asks = [("", "", "")]
    a = [asks, [("read", "1", "a")], asks, [("write", "1", "a")]]
    b = [asks, [("list", "", "")], asks, [("read", "2", "b")], asks, [("write", "2", "b")]]
    pairs = [(row.a and row.a.name, row.b.name) for row in align(run_of(a), run_of(b)) if row.b.name]
    assert pairs == [(None, "list"), ("read", "read"), ("write", "write")]


def test_two_long_loops_of_one_call():
    loop = [[("poll", "", "busy")]] * 2500
    differing, place = compared([[("start", "", "")], *loop], [*loop, [("stop", "", "")]])
    assert (len(differing), place.reason) == (2, "only_a")
