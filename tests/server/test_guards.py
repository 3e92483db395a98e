"""Tokens, other sites' pages and oversized bodies."""

import http.client
import re

import pytest
import urllib3

import statelog
from statelog_schemas.limits import MESSAGE_BYTES_MAX
from tests.support.server import Server, cli

TOKENS = ["--write-token", "write", "--read-token", "read", "--admin-token", "admin"]
PUBLIC = {"/livez", "/healthz", "/readyz"}
FOR_WRITERS = {("POST", "/v1/records"), ("POST", "/v1/mutations"), ("POST", "/v1/traces")}
FOR_WRITERS |= {("POST", f"/v1/leases{rest}") for rest in ("", "/renew", "/release", "/records")}
FOR_WRITERS |= {("POST", "/v1/guard"), ("POST", "/v1/guard/rulings")}
FOR_WRITERS |= {("GET", "/v1/guard/marks"), ("GET", "/v1/guard/verdict")}
FOR_RESUMING = {("GET", "/v1/records"), ("GET", "/v1/replay"), ("POST", "/v1/sync"), ("GET", "/v1/whoami")}
FOR_RESUMING |= {("POST", "/v1/heads"), ("GET", "/v1/replicas"), ("POST", "/v1/records/compare")}
FOR_ADMINS = {("POST", "/v1/seal"), ("POST", "/v1/erase"), ("POST", "/v1/expire"), ("POST", "/v1/resolve")}
FOR_ADMINS |= {("GET", "/v1/tokens"), *(("POST", f"/v1/tokens{rest}") for rest in ("", "/rotate", "/revoke"))}
FOR_ADMINS |= {("GET", "/v1/access"), ("POST", "/v1/access/write-off")}
FOR_OPERATORS = {("POST", f"/v1/{rest}") for rest in ("directives", "silences", "silences/end")}
FOR_OPERATORS |= {("POST", f"/v1/alerts/{rest}") for rest in ("acknowledge", "acknowledge-matching")}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("guarded"), *TOKENS) as running:
        yield running


@pytest.fixture(scope="module")
def unguarded(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("unguarded")) as running:
        yield running


def status(server, method, path, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return urllib3.request(method, server.url + path, headers=named, retries=False).status


def allowed_roles(route):
    if route in FOR_ADMINS:
        return {"admin"}
    if route in FOR_OPERATORS:
        return {"operate", "admin"}
    if route in FOR_RESUMING:
        return {"write", "read", "operate", "admin"}
    return {"write", "admin"} if route in FOR_WRITERS else {"read", "operate", "admin"}


def test_every_route_refuses_a_missing_wrong_or_weaker_token(guarded):
    paths = guarded.http.json("/openapi.json")["paths"]
    routes = [(method.upper(), path) for path in paths if path not in PUBLIC for method in paths[path]]
    assert set(routes) >= FOR_ADMINS | FOR_OPERATORS | FOR_RESUMING | FOR_WRITERS
    tokens = {role: role for role in ("write", "read", "admin")}
    tokens["operate"] = statelog.History(guarded.url, "admin").create_token("ops", role="operate")["token"]
    for method, template in routes:
        path = re.sub(r"\{\w+\}", "1", template)
        assert status(guarded, method, path) == 401, path
        assert status(guarded, method, path, Authorization="Bearer wrong") == 401, path
        for role, token in tokens.items():
            refused = status(guarded, method, path, Authorization=f"Bearer {token}") in (401, 403)
            assert refused == (role not in allowed_roles((method, template))), (method, path, role)


def test_an_address_beyond_loopback_needs_tokens(tmp_path):
    refusal = cli("serve", "--host", "0.0.0.0", "--data", tmp_path)
    assert refusal.returncode == 1
    assert "--write-token" in refusal.stderr


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1.rebound.example"},
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Sec_Fetch_Site": "same-site"},
    ],
)
def test_another_sites_page_can_neither_read_nor_post(unguarded, headers):
    assert status(unguarded, "GET", "/v1/status", **headers) == 403
    assert status(unguarded, "POST", "/v1/records", **headers) == 403


def test_our_own_pages_can(unguarded):
    assert status(unguarded, "POST", "/v1/records", Origin=unguarded.url, Sec_Fetch_Site="same-origin") == 200
    assert status(unguarded, "GET", "/v1/status", Host=f"[::1]:{unguarded.port}") == 200


def test_an_oversized_body_is_refused_before_it_is_sent(unguarded):
    connection = http.client.HTTPConnection("127.0.0.1", unguarded.port, timeout=30)
    connection.request("POST", "/v1/records", headers={"Content-Length": str(MESSAGE_BYTES_MAX + 1)})
    assert connection.getresponse().status == 413


def test_an_oversized_body_of_unstated_length_is_refused(unguarded):
    chunks = (b" " * 2**20 for _ in range(5))
    assert urllib3.request("POST", f"{unguarded.url}/v1/sql", body=chunks, retries=False).status == 413
