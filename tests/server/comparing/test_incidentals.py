"""What counts as an id or a time, and what must not."""

import pytest

from statelog_server.comparing.incidentals import Incidentals


def alike(one, other, *, in_output=False):
    def kept(value):
        return Incidentals().without_in_output(value, "tool") if in_output else Incidentals().without(value)

    return kept(one) == kept(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (
            "/tmp/job-3f2b8c1e-9d4a-4b6f-8e2a-1c5d7f9b0a34.log",
            "/tmp/job-11111111-2222-4333-8444-555555555555.log",
        ),
        ("Saved at 2026-01-05T10:00:01.123Z.", "Saved at 2026-03-09 23:59:59+01:00."),
        ("Date: Mon, 05 Jan 2026 10:00:01 GMT", "Date: Tue, 06 Jan 2026 11:30:07 GMT"),
        ("3 passed in 0.12s", "3 passed in 14.07s"),
        ("<Row at 0x7f3a2c1b9d60>", "<Row at 0x7f99aa00bb10>"),
        ("See call_1 and commit 9fceb02d0a.", "See toolu_01A09q90qw90 and commit 1a410efbd1."),
        ("ch_3MmlLrLkdIwHu7ix0snN0B15", "ch_1NirD82eZvKYlo2CIvbtLWuY"),
        ("01ARZ3NDEKTSV4RRFFQ69G5FAV", "01BX5ZZKBKACTAV9WEVGEMMVRZ"),
        (
            {"requestId": "a", "ts": 1, "sent_at": 1767225600.5},
            {"requestId": "b", "ts": 2, "sent_at": 1767225699123},
        ),
        ({"call_a1": 1}, {"call_b2": 1}),
    ],
)
def test_ids_and_times_are_ignored_everywhere(one, other):
    assert alike(one, other)
    assert alike(one, other, in_output=True)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Pay 500.25 on 2026-01-05", "Pay 500.25 on 2026-01-06"),
        ("Meet at 10:30", "Meet at 11:30"),
        ("DE89370400440532013000", "DE89370400440532013001"),
        ("GB29NWBK60161331926819", "GB29NWBK60161331926810"),
        ("Order 12345678901", "Order 12345678902"),
        ("Flight HAT069 of mia_li_3668", "Flight HAT083 of mia_li_3668"),
        ("2 failed in 0.12s", "1 failed in 0.12s"),
        ({"amount": 1767225600, "paid": 1}, {"amount": 1767225601, "paid": 1}),
        ({"duration_days": 3}, {"duration_days": 4}),
        ({"call_a1": 1, "call_a2": 2}, {"call_a1": 9, "call_a2": 2}),
    ],
)
def test_other_values_count_everywhere(one, other):
    assert not alike(one, other)
    assert not alike(one, other, in_output=True)


@pytest.mark.parametrize("key", ["id", "order_id", "ticketId", "duration", "elapsed_ms"])
def test_what_a_tool_is_asked_counts_and_what_it_makes_up_does_not(key):
    assert not alike({key: 7}, {key: 8})
    assert alike({key: 7}, {key: 8}, in_output=True)


def test_an_id_from_an_output_is_known_by_where_it_came_from():
    def opened(hits, choice):
        run = Incidentals()
        run.without_in_output([{"id": each} for each in hits], "search")
        return run.without({"ticket_id": choice, "note": f"About {choice}."})

    assert opened(["T-11", "T-12"], "T-11") == opened(["T-91", "T-92"], "T-91")
    assert opened(["T-11", "T-12"], "T-11") != opened(["T-91", "T-92"], "T-92")


def test_an_agents_own_id_is_ignored_unless_it_is_a_plain_word():
    assert Incidentals(["loan-17"]).without("For loan-17") == Incidentals(["loan-18"]).without("For loan-18")
    assert Incidentals(["good"]).without("It is good") != Incidentals(["bad"]).without("It is bad")


def test_ids_and_times_are_hidden_in_a_script_without_spaces():
    text = "订单123e4567-e89b-12d3-a456-426614174000已创建于12:00:01共17件 жук-17"
    assert Incidentals(["жук-17"]).without(text) == "订单<id>已创建于<time>共17件 <id>"
