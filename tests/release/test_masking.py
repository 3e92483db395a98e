"""Release 0.1 masked less. What it stored must still be known again when it is sent a second time."""

import json

import statelog
from tests.release.test_imports import import_as
from tests.server.importing.reading import lines
from tests.server.test_import import imported
from tests.server.test_json_route import post
from tests.server.test_masking import ARGUMENTS, EMAIL, TALK
from tests.support.server import Server


def test_files_with_secrets_that_the_first_release_left_unmasked(release, server, tmp_path):
    (folder := tmp_path / "files").mkdir()
    states = [{"n": 0}, {"n": 1, "login": ARGUMENTS}, {"n": 2}]
    changes = [{"agent": "clean", "state": {"n": 0}}, *({"agent": "b", "state": each} for each in states)]
    for name, items in {"states": states, "changes": changes, "chat": TALK, "short": states[:1]}.items():
        (folder / f"{name}.jsonl").write_bytes(lines(items))
    first = import_as(release, server, folder)
    again = imported(server, folder)
    assert (again["added"], again["known"]) == (0, first["added"])

    # A file whose secret comes only after the upgrade is masked as today.
    (folder / "short.jsonl").write_bytes(lines(states))
    assert [imported(server, folder)["added"] for _ in range(2)] == [2, 0]
    assert statelog.History(server.url).state("short", 1)["login"]["db_password"] == statelog.Masked()

    (file := folder / "states.jsonl").write_bytes(lines([*states, {"to": EMAIL}]))
    refused = imported(server, file, "--mask", "email", status=1)
    assert (refused["added"], "knew no patterns" in refused["problems"][0]) == (0, True)


def test_a_post_that_is_retried_after_the_upgrade(release, tmp_path):
    request = {"agent": "a", "state": {"login": json.dumps(ARGUMENTS)}, "idempotency_key": "k"}
    with release.server(tmp_path) as server:
        answer = post(server, **request)
        server.settle()
    with Server(tmp_path, "--mask", "email") as server:
        assert post(server, **request) == answer | {"logged": False}
