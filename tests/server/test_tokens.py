"""Named tokens, and people who sign in through a proxy."""

import http.client
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlencode

import pytest

import statelog
from statelog.http import Http
from statelog_schemas.api.guarding import WATCH_SECONDS_MAX, WatchMarks
from statelog_schemas.errors import Conflict, InvalidInput, NotAllowed, NotFound, SetupError, Unavailable
from statelog_schemas.record.framing import join_batch
from statelog_schemas.teams import WHOLE_FLEET, Team
from statelog_schemas.times import now_us, parse_duration
from statelog_server.auth.callers import ADMIN, ANONYMOUS, READ, Caller
from statelog_server.auth.doorkeeper import Credentials, Doorkeeper
from statelog_server.auth.grant_book import GrantBook
from statelog_server.auth.grants import NO_END_US, expiring, lies_within
from statelog_server.auth.proxy import TrustedProxy
from tests.support.chains import Chain
from tests.support.clickhouse import ClickHouseServer
from tests.support.programs import eventually
from tests.support.server import Server
from tests.support.tokens import ADMIN_TOKEN, admin_of, guarded_server, history_as, make_token

PROXY = "127.0.0.2"
ROOT = Caller(frozenset({"admin"}), "root")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--read-token", "r1", "--read-token", "both", "--write-token", "both"]
    proxy = ["--trusted-proxy", PROXY, "--groups-header", "X-Forwarded-Groups"]
    with guarded_server(tmp_path_factory.mktemp("tokens"), *flags, *proxy) as running:
        yield running


def is_refused(history):
    try:
        history.whoami()
    except NotAllowed:
        return True
    return False


def test_the_command_prints_the_token_alone_and_only_its_hash_is_kept(server):
    limits = ["--type", "loans", "--tag", "team=a", "--tag", "team=b"]
    made = server.cli("token", "create", "ana", "--role", "read", *limits, STATELOG_TOKEN=ADMIN_TOKEN)
    [secret] = made.stdout.splitlines()
    assert "ana has the role read for type loans, tag team=a or b, until" in made.stderr
    found = statelog.History(server.url, secret).whoami()
    assert (found["name"], found["roles"], found["tags"]) == ("ana", ["read"], {"team": ["a", "b"]})
    listed = server.cli("token", "list", STATELOG_TOKEN=ADMIN_TOKEN).stdout
    assert "ana" in listed
    assert secret not in listed
    with pytest.raises(InvalidInput, match="looks like a token's secret"):
        admin_of(server).revoke_token(secret)
    rows = admin_of(server).access()
    assert secret not in str(rows)
    assert rows[-1]["target"] == "[a token]"

    assert server.cli("token", "revoke", "ana", STATELOG_TOKEN=ADMIN_TOKEN).returncode == 0
    with pytest.raises(NotAllowed, match="'ana' was revoked at"):
        statelog.History(server.url, secret).agents()
    [ended] = [each for each in admin_of(server).tokens(ended=True) if each["name"] == "ana"]
    assert (ended["status"], ended["revoked_by"]) == ("revoked", "flag:admin")


def test_the_flags_tokens_have_names(server):
    found = [statelog.History(server.url, token).whoami() for token in ("r1", "both")]
    assert [(it["name"], it["roles"]) for it in found] == [
        ("flag:read", ["read"]),
        ("flag:write", ["read", "write"]),
    ]


def test_a_token_expires_unless_it_never_does(server):
    brief, lasting = (history_as(server, "read", expires=each) for each in ("1s", "never"))
    eventually(lambda: is_refused(brief))
    with pytest.raises(NotAllowed, match="expired at"):
        brief.agents()
    assert lasting.whoami()["expires"] is None


def test_a_lasting_token_is_warned_of_in_its_last_week_until_it_is_rotated(chdb_store, server):
    book, now, day = GrantBook(chdb_store.engine), now_us(), parse_duration("1d")
    for name, ends_us in (("lasting", now + 30 * day), ("brief", now + 3 * day), ("endless", NO_END_US)):
        book.create(ROOT, name, "write", WHOLE_FLEET, ends_us, closes=False)

    def warned(after_days):
        return [grant.name for grant in expiring(book.all(), now + after_days * day)]

    assert [*map(warned, (0, 22, 24, 31))] == [[], [], ["lasting"], []]
    book.rotate(ROOT, "lasting", 29 * day, now + 90 * day, closes=False)
    assert warned(24) == []
    assert b"\nstatelog_tokens_expiring 0.0\n" in server.http.request("GET", "/metrics")


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("kafka:ops", {}, "letters, digits"),
        ("flag:admin", {}, "letters, digits"),
        ("Anonymous", {}, "uses the name"),
        ("person: ", {}, "as the proxy sends it"),
        ("ok", {"expires": "soon"}, "is no expiry"),
        ("ok", {"expires": "2001-01-01"}, "in the future"),
        ("ok", {"expires": "999999999999w"}, "within 100 years"),
        ("ok", {"expires": "6m"}, "minutes or months"),
        ("ok", {"tags": {"team": ""}}, "neither may be empty"),
        ("ok", {"types": [""]}, "at least 1 character"),
        ("ok", {"tags": {"": "a"}}, "NAME=VALUE"),
        ("ok", {"tags": {"team": []}}, "has no value"),
    ],
)
def test_bad_input_makes_no_token(server, name, options, said):
    with pytest.raises(InvalidInput, match=said):
        make_token(server, "read", name, **options)
    assert "ok" not in [each["name"] for each in admin_of(server).tokens()]


def test_rotation_keeps_the_name_and_the_team(server):
    admin, first = admin_of(server), history_as(server, "operate", "pager", types="loans", expires="never")
    with pytest.raises(Conflict, match="Rotate it"):
        make_token(server, "read", "pager")
    second = statelog.History(server.url, admin.rotate_token("pager")["token"])
    assert first.whoami()["expires"] is not None
    assert second.whoami() == first.whoami() | {"expires": None}
    third = statelog.History(server.url, admin.rotate_token("pager", grace="0s")["token"])
    assert [*map(is_refused, (first, second, third))] == [True, True, False]
    with pytest.raises(NotAllowed, match="was rotated"):
        second.whoami()
    admin.revoke_token("pager")
    with pytest.raises(NotAllowed, match="was revoked"):
        second.whoami()


def test_a_limit_that_looks_like_a_list_or_a_pattern_gets_a_note(server):
    made = admin_of(server).create_token("listed", role="read", types="loan*", tags={"team": ["a,b", "c"]})
    assert [note.split()[0] for note in made["notes"]] == ["'loan*'", "'a,b'"]


def test_a_limited_admin_reaches_only_within_its_team(server):
    make_token(server, "read", "of-b", tags={"team": "b"})
    lead = history_as(server, "admin", "lead-of-a", tags={"team": "a"})
    for wider in ({}, {"tags": {"team": ["a", "b"]}}, {"types": "loans"}, {"tags": {"team": "b"}}):
        with pytest.raises(NotAllowed, match="within your own team"):
            lead.create_token("wider", role="read", **wider)
    lead.create_token("narrower", role="write", types="loans", tags={"team": "a"})
    assert [each["name"] for each in lead.tokens(ended=True)] == ["lead-of-a", "narrower"]
    for change in (lead.revoke_token, lead.rotate_token):
        with pytest.raises(NotFound):
            change("of-b")
    admin_of(server).revoke_token("of-b")
    with pytest.raises(Conflict, match="is taken"):
        lead.create_token("of-b", role="read", tags={"team": "a"})


def test_one_team_lies_within_another_exactly_if_it_covers_no_other_agent():
    choices = [(), ("x",), ("y",), ("x", "y")]
    teams = [
        Team.of(types, [*(("a", it) for it in a), *(("b", it) for it in b)])
        for types, a, b in itertools.product(choices, repeat=3)
    ]
    agents = [(kind, {"a": a, "b": b}) for kind, a, b in itertools.product("xyz", repeat=3)]
    covered = {team: {at for at, agent in enumerate(agents) if team.covers(*agent)} for team in teams}
    for team, wider in itertools.product(teams, repeat=2):
        assert lies_within(team, wider) == (covered[team] <= covered[wider])


def test_an_operator_silences_under_its_own_name(server):
    silence = history_as(server, "operate", "night-shift").silence("1h", reason="Known", rule="X", by="kim")
    assert silence["author"] == "night-shift (says kim)"
    with pytest.raises(NotAllowed, match="operate role"):
        history_as(server, "read").end_silence(silence["id"])
    assert Caller(frozenset(), "person:kim").author("kim") == "person:kim"
    assert Caller(frozenset(), ANONYMOUS).author("kim") == "kim"


def test_a_revocation_ends_a_tail(server):
    tail = history_as(server, "read", "watcher").tail()
    with ThreadPoolExecutor() as pool:
        tailing = pool.submit(next, tail)
        admin_of(server).revoke_token("watcher")
        with pytest.raises(NotAllowed, match="was revoked"):
            tailing.result(60)


def test_a_long_poll_ends_with_its_token(server):
    admin, cursor = admin_of(server), server.http.ask(WatchMarks(wait_seconds=0))["cursor"]
    query = urlencode({"cursor": cursor, "wait_seconds": WATCH_SECONDS_MAX})
    endings = {
        "was revoked": admin.revoke_token,
        "was rotated": lambda name: admin.rotate_token(name, grace="1s"),
    }
    for number, (said, end) in enumerate(endings.items()):
        token = make_token(server, "write", name := f"waiter-{number}")
        # It gives up before the poll would end by itself.
        with closing(http.client.HTTPConnection("127.0.0.1", server.port, WATCH_SECONDS_MAX - 2)) as polling:
            polling.request("GET", f"/v1/guard/marks?{query}", headers={"Authorization": f"Bearer {token}"})
            assert not is_refused(statelog.History(server.url, token))
            end(name)
            answer = polling.getresponse()
            assert (answer.status, said in json.load(answer)["error"]["message"]) == (401, True)


def ask_from(server, source, *headers, route="GET /v1/whoami", body=None):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, source_address=(source, 0), timeout=60)
    content = json.dumps(body).encode() if body else b""
    connection.putrequest(*route.split(), skip_host=any(name == "Host" for name, _ in headers))
    for header in (*headers, ("Content-Type", "application/json"), ("Content-Length", len(content))):
        connection.putheader(*header)
    connection.endheaders(content)
    answer = connection.getresponse()
    return answer.status, json.load(answer)


def test_a_proxys_header_counts_only_from_its_address(server):
    kim = ("X-Forwarded-Email", "Kim@Example.com")
    status, answer = ask_from(server, PROXY, kim)
    assert status == 401
    assert "person:kim@example.com --role" in answer["error"]["message"]
    assert make_token(server, "read", "person:KIM@example.com", tags={"team": "a"}) is None

    forwarded = ("X-Forwarded-For", "192.0.2.1, 192.0.2.7")
    status, answer = ask_from(server, PROXY, kim, forwarded, ("Authorization", "Bearer the-proxys-own"))
    assert (status, answer["name"], answer["tags"]) == (200, "person:kim@example.com", {"team": ["a"]})
    assert ask_from(server, PROXY, kim, forwarded, route="GET /v1/agents")[0] == 200
    assert admin_of(server).access(principal="person:kim@example.com")[-1]["address"] == "192.0.2.7"

    assert ask_from(server, "127.0.0.1", kim)[0] == 401
    assert ask_from(server, "127.0.0.1", kim, ("X-Forwarded-For", PROXY))[0] == 401
    assert ask_from(server, PROXY, kim, ("X-Forwarded-Email", "lee@example.com"))[0] == 401
    assert ask_from(server, PROXY, ("X-Forwarded-Email", "\u212aim@example.com".encode()))[0] == 401
    assert ask_from(server, PROXY, kim, ("Host", "rebound.example"))[0] == 403
    assert ask_from(server, PROXY)[0] == 401


def test_a_groups_role_counts_for_the_routes_that_it_suffices_for(server):
    make_token(server, "read", "group:staff")
    make_token(server, "operate", "group:loans-on-call", types="loans")
    lee = ("X-Forwarded-Email", "lee@example.com"), ("X-Forwarded-Groups", "other, Staff,loans-on-call")
    assert ask_from(server, PROXY, *lee)[1]["types"] == []
    silence = {"duration": "1h", "reason": "Known"}
    status, made = ask_from(server, PROXY, *lee, route="POST /v1/silences", body=silence | {"type": "loans"})
    assert (status, made["author"]) == (200, "person:lee@example.com")
    assert ask_from(server, PROXY, *lee, route="POST /v1/silences", body=silence | {"type": "hr"})[0] == 403
    admin_of(server).revoke_token("group:staff")
    assert ask_from(server, PROXY, *lee)[1]["types"] == ["loans"]
    # Teams do not add up, but a later grant that covers the earlier one takes its place.
    for types, seen in ((["hr"], ["loans"]), (["hr", "loans"], ["hr", "loans"])):
        make_token(server, "read", "person:lee@example.com", types=types)
        assert ask_from(server, PROXY, *lee)[1]["types"] == seen


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (([], "X-User", None), "Say where the proxy is"),
        ((["0.0.0.0/0"], None, None), "anyone could sign in"),
        ((["proxy.example"], None, None), "takes an IP address"),
        ((["10.0.0.1"], "X-User: kim", None), "not a header's name"),
    ],
)
def test_a_proxy_that_is_named_wrongly_stops_the_start(flags, said):
    with pytest.raises(SetupError, match=said):
        TrustedProxy.of(*flags)


def test_an_open_server_says_so_and_closes_for_good_with_its_first_admin(tmp_path):
    with Server(tmp_path) as server:
        anyone = statelog.History(server.url)
        made = server.cli("token", "create", "reader", "--role", "read")
        assert "still open" in made.stderr
        with pytest.raises(NotAllowed, match="admin role"):
            statelog.History(server.url, made.stdout.strip()).tokens()
        assert is_refused(statelog.History(server.url, made.stdout.strip() + "0"))
        assert statelog.History(server.url, "any-other").whoami()["open"]

        root = anyone.create_token("root", role="admin")
        assert "From now on" in root["notes"][0]
        assert is_refused(anyone)
        revoked = server.cli("token", "revoke", "root", STATELOG_TOKEN=root["token"])
        assert "--admin-token" in revoked.stderr
        assert is_refused(anyone)
        server.stop()
        server.start()
        assert is_refused(anyone)
        assert statelog.History(server.url, made.stdout.strip()).whoami()["open"] is False


def test_a_server_stays_closed_without_its_flags_and_without_its_table(chdb_store, tmp_path):
    def door(may_be_open=True):
        return Doorkeeper(GrantBook(chdb_store.engine), [], tmp_path, may_be_open=may_be_open)

    with pytest.raises(SetupError, match="needs tokens"):
        door(may_be_open=False).check_start("0.0.0.0")
    _, secret = door().book.create(ROOT, "reader", "read", WHOLE_FLEET, NO_END_US, closes=True)
    assert secret not in str(chdb_store.engine.rows("SELECT * FROM grant_log"))
    (beyond := door(may_be_open=False)).check_start("0.0.0.0")
    assert beyond.identify(Credentials(secret), READ).name == "reader"
    assert not door().identify(Credentials(), ADMIN).roles
    chdb_store.engine.command("TRUNCATE TABLE grant_log")
    assert not door().identify(Credentials(), ADMIN).roles


def test_servers_share_tokens_and_check_them_while_clickhouse_is_away(tmp_path):
    with (
        ClickHouseServer(tmp_path / "clickhouse") as clickhouse,
        guarded_server(tmp_path / "one", "--clickhouse", clickhouse.url) as one,
        guarded_server(tmp_path / "two", "--clickhouse", clickhouse.url) as two,
    ):
        kept, revoked = (make_token(one, "write", name) for name in ("kept", "revoked"))
        eventually(lambda: not is_refused(statelog.History(two.url, revoked)))
        admin_of(one).revoke_token("revoked")
        eventually(lambda: is_refused(statelog.History(two.url, revoked)))

        clickhouse.kill()
        batch = join_batch(Chain("during", {}).messages)
        Http(two.url, kept).request("POST", "/v1/records", body=batch)
        with pytest.raises(NotAllowed):
            Http(two.url, revoked).request("POST", "/v1/records", body=batch)
        with pytest.raises(Unavailable):
            admin_of(two).revoke_token("kept")
        clickhouse.start()
        [entry] = eventually(lambda: list(admin_of(two).log("during")), ignoring=(Unavailable,))
        assert entry.principal == "kept"
        outcomes = {(row["action"], row["outcome"]) for row in admin_of(two).access()}
        assert outcomes >= {("write", "refused"), ("token", "failed")}
