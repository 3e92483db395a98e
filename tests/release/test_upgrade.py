"""The first release's SDK against today's server, and what that release stored under today's code."""

from pathlib import Path

import pytest

import statelog
from statelog_schemas.record import encode_record
from tests.support.chains import Chain, stray
from tests.support.programs import eventually
from tests.support.release import TODAY
from tests.support.server import Server

PROGRAM = Path(__file__).with_name("program.py")
RULES = """
rules:
  - {alert: Risk, agents: {id: loan}, invariant: "state.risk <= 1.0"}
  - {alert: Loop, loop: {repeats: 3}}
"""

# Answers that may change: the upgrade seals every agent once more.
MOVING = ("/verify/seal_size", "/verify/claims")

pytestmark = pytest.mark.timeout(900)


def step(installation, name, folder, server):
    kafka = (server.kafka.bootstrap, server.kafka.prefix) if server.kafka else ()
    return installation.run(PROGRAM, name, folder, server.url, *kafka)


def alerts(server):
    return {each.rule: (each.id, each.status) for each in statelog.History(server.url).alerts("loan")}


def lost(then, now, path=""):
    """The places at which `now` lacks or changes something of `then`.

    An object may gain members, and a graph's edges have no order.
    """
    if type(then) is type(now) is dict:
        return [each for key in then for each in lost(then[key], now.get(key, "absent"), f"{path}/{key}")]
    if path.endswith("/edges"):
        then, now = sorted(then, key=repr), sorted(now, key=repr)
    if type(then) is type(now) is list and len(then) == len(now):
        return [each for pair in zip(then, now, strict=True) for each in lost(*pair, f"{path}/*")]
    return (
        []
        if (type(then), then) == (type(now), now)
        or path.startswith(MOVING)
        or path.endswith(("since", "until"))
        else [path]
    )


def test_the_old_sdk_and_commands_work_against_todays_server(release, tmp_path, pipeline):
    step(release, "write", tmp_path, pipeline)
    seen = step(release, "read", tmp_path, pipeline)
    assert seen["verified"].startswith("(True, [], 9,")
    assert seen["blame"] == "[(0, None, 0.1, ''), (1, 0.1, 1.5, 'scored')]"
    assert seen == step(TODAY, "read", tmp_path, pipeline)
    for command in (["state", "loan"], ["log", "loan"], ["blame", "loan"], ["fleet", "top"], ["verify"]):
        old = release.cli(*command, "--url", pipeline.url)
        assert old.returncode == 0, old.stderr
        assert old.stdout == pipeline.cli(*command).stdout
    assert step(release, "go_on", tmp_path, pipeline) == [0.5, {"n": 1}, True]


def test_todays_server_goes_on_from_what_the_old_one_stored(release, tmp_path, mode):
    (rules := tmp_path / "rules.yml").write_text(RULES)
    with release.server(tmp_path, "--rules", rules, **mode) as old:
        step(release, "write", tmp_path, old)
        risk_id, _ = eventually(lambda: alerts(old).get("Risk"))
        seen, answered = (step(release, name, tmp_path, old) for name in ("read", "answers"))
        assert old.stop() == 0

    with Server(tmp_path, "--rules", rules, **mode) as new:
        assert step(TODAY, "read", tmp_path, new) == seen
        assert lost(answered, step(TODAY, "answers", tmp_path, new)) == []
        hits = statelog.History(new.url).search("FEES")
        assert [(hit.agent_id, hit.version, hit.path) for hit in hits] == [
            ("looper", n, "/q") for n in (1, 2)
        ]
        assert step(TODAY, "go_on", tmp_path, new) == [0.5, {"n": 1}, True]
        # The alert that was open resolves, and the two calls that the old release counted still count.
        eventually(lambda: alerts(new) == {"Risk": (risk_id, "resolved")})
        [loop] = eventually(lambda: statelog.History(new.url).alerts("looper"))
        assert (loop.rule, loop.version) == ("Loop", 3)


def test_what_the_old_release_sealed_is_protected_from_the_first_start(release, tmp_path):
    def resolving(chain):
        return chain.add({"paid": 5}, kind="resolve", anchor_reason="resolve").messages

    names = ("forged-before", "forged-after", "haunted")
    with release.server(tmp_path) as old:
        old.send([message for name in names for message in Chain(name, {}).add({"paid": 9000}).messages])
        history = statelog.History(old.url)
        kept = {"seal": history.seal(), "key": history.public_key()}
        old.send(resolving(Chain("forged-before", {}, writer="forger")))
        old.send([encode_record(stray(Chain("haunted", {}), 10**12))])
        history.seal()
        assert old.stop() == 0

    with Server(tmp_path) as new:
        new.send(resolving(Chain("forged-after", {}, writer="forger")))
        history = statelog.History(new.url)
        assert [history.state(name) for name in names] == [{"paid": 5}, {"paid": 9000}, {"paid": 9000}]
        problems = {each.agent_id: each.kind for each in history.verify(**kept).problems}
        assert problems == dict(zip(names, ("displaced", "divergence", "stray"), strict=True))
