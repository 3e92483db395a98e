"""Named tokens on a real server.

with guarded_server(tmp_path) as server:
    secret = make_token(server, "read", types=["loans"], tags={"team": "a"})
    history = history_as(server, "operate", tags={"team": "b"})
"""

import itertools

import statelog
from tests.support.server import Server

ADMIN_TOKEN = "the-admin-of-the-tests"

_numbers = itertools.count(1)


def guarded_server(folder, *options, **keywords):
    """A Server that needs tokens. Its own `http`, send() and settle() use ADMIN_TOKEN."""
    return Server(folder, "--admin-token", ADMIN_TOKEN, *options, token=ADMIN_TOKEN, **keywords)


def admin_of(server):
    return statelog.History(server.url, ADMIN_TOKEN)


def make_token(server, role, name=None, **options):
    """The secret of a new token. The options are those of History.create_token()."""
    with admin_of(server) as admin:
        return admin.create_token(name or f"{role}-{next(_numbers)}", role=role, **options)["token"]


def history_as(server, role, name=None, **options):
    return statelog.History(server.url, make_token(server, role, name, **options))
