"""Who may write to an agent, in the moments when the store cannot say yet."""

import pytest

from statelog_schemas.errors import Conflict, InvalidInput, Unavailable
from statelog_schemas.teams import WHOLE_FLEET, Team
from statelog_server.auth import ownership
from statelog_server.auth.ownership import Ownership
from tests.support.chains import Chain
from tests.support.stores import put

A, B = (Team.of(tags=[("team", name)]) for name in "ab")


class SlowLog:
    """A pipeline whose records reach the real store only when somebody waits for them."""

    def __init__(self, store, sees_all, monkeypatch):
        self.store, self.waiting, self.taken, self.queries = store, [], set(), 0
        rows = store.engine.rows

        def counted(sql, *parameters):
            self.queries += "FROM owners" in sql
            return rows(sql, *parameters)

        monkeypatch.setattr(store.engine, "rows", counted)
        self.is_new = (lambda name: name not in self.taken) if sees_all else None
        self.restart()

    def restart(self):
        self.ownership = Ownership(self.store.engine, self.flush, self.is_new)

    def flush(self):
        put(self.store, self.waiting)
        self.waiting = []

    def write(self, team, name, tag):
        records = first(name, tag)
        with self.ownership.admitted(records, team):
            self.waiting += records
            self.taken.add(name)


def first(name, tag):
    return Chain(name, {}, tags={"team": tag}).records


@pytest.fixture(params=["embedded", "with other servers"])
def log(request, chdb_store, monkeypatch):
    monkeypatch.setattr(ownership, "CLAIM_TRUSTED_SECONDS", 1e9)
    return SlowLog(chdb_store, request.param == "embedded", monkeypatch)


@pytest.mark.parametrize("first_writer", [A, WHOLE_FLEET])
def test_an_id_is_taken_before_its_record_is_stored_and_after_a_restart(log, first_writer):
    log.write(first_writer, "x", "a")
    for _ in range(2):
        with pytest.raises(Conflict, match="outside this token's team"):
            log.write(B, "x", "b")
        log.write(A, "x", "a")
        assert (log.ownership.may_read("x", A), log.ownership.may_read("x", B)) == (True, False)
        log.restart()


def test_a_known_agent_costs_no_query_and_a_writer_without_limits_never_does(log):
    log.write(WHOLE_FLEET, "theirs", "b")
    assert log.queries == 0
    log.write(A, "x", "a")
    with pytest.raises(Conflict):
        log.write(A, "theirs", "a")
    before = log.queries
    for _ in range(5):
        log.write(A, "x", "a")
        with pytest.raises(Conflict):
            log.write(A, "theirs", "a")
    assert log.queries == before


def test_a_refused_batch_claims_nothing(log):
    log.write(B, "theirs", "b")
    for second, error in ((first("theirs", "a"), Conflict), (first("y", "b"), InvalidInput)):
        with pytest.raises(error), log.ownership.admitted([*first("x", "a"), *second], A):
            pytest.fail("The batch was let through.")
    log.write(B, "x", "b")


def test_later_tags_do_not_hand_an_agent_over(log):
    log.write(WHOLE_FLEET, "x", "a")
    log.flush()
    log.restart()
    log.write(WHOLE_FLEET, "x", "b")
    with pytest.raises(Conflict):
        log.write(B, "x", "b")


def test_a_claim_whose_write_failed_gives_way_to_the_record_that_was_stored(log):
    with pytest.raises(Unavailable), log.ownership.admitted(first("x", "a"), A):
        raise Unavailable("The disk is full.")
    log.write(WHOLE_FLEET, "x", "b")
    with pytest.raises(Conflict):
        log.write(A, "x", "a")


def test_a_claim_that_is_overtaken_does_not_last(log):
    with log.ownership.admitted(records := first("x", "a"), A):
        log.write(WHOLE_FLEET, "x", "b")
        log.waiting += records
    with pytest.raises(Conflict):
        log.write(A, "x", "a")


def test_a_flood_of_ids_does_not_free_one_whose_write_is_under_way(log, monkeypatch):
    monkeypatch.setattr(ownership, "OWNERS_BYTES_MAX", 2000)
    with log.ownership.admitted(first("x", "a"), A):
        for number in range(5):
            log.write(WHOLE_FLEET, f"flood-{number}", "b")
        with pytest.raises(Conflict):
            log.write(B, "x", "b")


def test_a_claim_that_lost_at_another_server_ends_and_never_allows_a_read(chdb_store, monkeypatch):
    log = SlowLog(chdb_store, False, monkeypatch)
    with log.ownership.admitted(records := first("x", "a"), A):
        put(chdb_store, first("x", "b"), records)
    assert not log.ownership.may_read("x", A)

    with log.ownership.admitted(records := first("y", "a"), A):
        put(chdb_store, first("y", "b"), records)
    monkeypatch.setattr(ownership, "CLAIM_TRUSTED_SECONDS", -1)
    with pytest.raises(Conflict):
        log.write(A, "y", "a")


def test_during_an_outage_known_agents_go_on_and_one_writer_at_a_time_waits(chdb_store):
    put(chdb_store, first("known", "a"))
    waits = []

    def wait_stored():
        waits.append(1)
        if len(waits) == 2:
            with pytest.raises(Unavailable, match="whose an agent is"):
                owners.is_foreign("other", A)
            with owners.admitted(first("known", "a"), A):
                pass
        if len(waits) < 3:
            raise Unavailable("The sink is down.")

    owners = Ownership(chdb_store.engine, wait_stored, None)
    assert owners.may_read("known", A)
    for _ in range(2):
        with pytest.raises(Unavailable, match="The sink is down"):
            owners.is_foreign("new", A)
    assert (owners.is_foreign("new", A), len(waits)) == (False, 3)
