"""A user's program, written against the first release: `program.py STEP FOLDER URL [KAFKA PREFIX]`.

Each step prints JSON. It runs under a release's interpreter and under today's, and so it never changes.
"""

import contextlib
import json
import sys
import urllib.request
from decimal import Decimal
from pathlib import Path
from urllib.parse import urlencode

import statelog
from statelog import Cause
from statelog.history.integrity import verify_export, verify_receipt

step, folder, url, *kafka = sys.argv[1:]
folder = Path(folder)
route = dict(zip(("kafka", "kafka_prefix"), kafka, strict=False))
history = statelog.History(url)
AGENTS = ("loan", "what-if", "helper", "east", "west", "twins", "open-twins", "old", "looper")


def search(agent, number):
    agent.record(agent.state, cause=Cause("tool_call", "search", f"call_{number}", {"q": "fees"}))


def write():
    with statelog.Log(url, journal=folder / "journal", **route) as log:
        loan = log.agent("loan", type="loan", initial={"risk": 0.1, "notes": []}, tags={"customer": "c-9"})
        with loan.mutate(
            "scored", cause=Cause("tool_call", "check", "call_1", {"password": "hunter22"})
        ) as state:
            state["risk"] = 1.5
            state["notes"].append({"fee": Decimal("1.50"), "raw": b"\xff", "pair": (1, 2.0)})
        loan.checkpoint("scored")
        loan.record({**loan.state, "status": "review"})
        loan.undo()
        loan.redo()
        loan.fork("what-if", version=1).end()
        helper = loan.spawn("helper", initial={})
        loan.receive(helper.send(task="look"))
        sites = [log.agent(name, type="site", initial={"stock": {"bolts": 10}}) for name in ("east", "west")]
        east, west = (site.share("inventory", "/stock", merge={"": "counter"}) for site in sites)
        for site, count in zip(sites, (9, 7), strict=True):
            site.record({"stock": {"bolts": count}})
        east.merge(west.deltas())
        looper = log.agent("looper", initial={})
        search(looper, 1)
        search(looper, 2)
        log.agent("erased", initial={"name": "Kim"}).end()
        assert log.flush(120)
    for name in ("twins", "open-twins"):
        for number in (1, 2):
            with statelog.Log(url, journal=folder / f"{name}-{number}", **route) as log:
                log.agent(name, initial={"writer": number}, resume="never").record({"writer": number, "n": 1})
                assert log.flush(120)
    history.sync(120)
    history.seal()
    history.resolve(
        "twins", keep=history.sql("SELECT writer FROM branches WHERE agent_id = 'twins'")[0]["writer"]
    )
    history.resolve("open-twins")
    (folder / "erasure.receipt").write_text(history.erase(["erased"]).receipt)
    assert history.expire("3650d ago", dry_run=True).records == 0
    with statelog.Log(url, journal=folder / "journal", **route) as log:
        old = log.agent("old", initial={"n": 0})
        old.record({"n": 1})
        old.checkpoint()
        assert log.flush(120)
    history.sync(120)
    (folder / "log.key").write_text(str(history.public_key()))
    (folder / "log.seal").write_text(history.seal().text)
    history.export("loan", folder / "loan.statelog")
    # These stay in the journal, for whichever release opens it next.
    with statelog.Log(journal=folder / "unshipped") as log:
        log.agent("offline", initial={"n": 0}).record({"n": 1})


def read():
    """What History answers, as text that is the same in every release."""
    history.sync(120)
    verified = history.verify(seal=folder / "log.seal", key=folder / "log.key")
    found = {
        "agents": [(each["agent_id"], each["version"], each["tags"]) for each in history.agents()],
        "blame": [(each.version, each.old, each.new, each.intent) for each in history.blame("loan", "/risk")],
        "fields": [(each.path, each.value) for each in history.annotate("loan")],
        "diff": history.diff("loan", 0, "checkpoint:scored"),
        "bisect": history.bisect("loan", "state.risk > 1.0").version,
        "why": [tuple(each) for each in history.why("helper", 1).ends],
        "impact": [tuple(each) for each in history.impact("helper", 1).ends],
        "snapshot": history.snapshot(["loan", "helper"]).states,
        "conflicts": history.conflicts("inventory"),
        "follow": list(history.follow("what-if", 0)),
        "sql": history.sql("SELECT agent_id, version, op, path, old, new FROM changes ORDER BY ALL"),
        "verified": (
            verified.ok,
            verified.problems,
            verified.agents,
            verified.records,
            verified.erased_agents,
        ),
        "export": verify_export(folder / "loan.statelog", folder / "log.key", seal=folder / "log.seal").ok,
        "new export": history.export("east", folder / "east.statelog", seal=folder / "log.seal").ok,
        "receipt": verify_receipt(folder / "erasure.receipt", folder / "log.key").agents,
    }
    for name in AGENTS:
        found[name] = [
            (each.hash, each.kind, each.cause and each.cause.input, history.state(name, each.version))
            for each in history.log(name)
        ]
    with contextlib.suppress(statelog.UnknownAgent):
        found["erased"] = history.state("erased")
    return {name: repr(value) for name, value in found.items()}


def answers():
    """The JSON of the routes that read, as a program in another language gets it."""
    loan, long_ago = {"agent": "loan"}, {"since": "1h ago"}
    requests = {
        "state": loan, "log": loan, "agent": loan, "annotate": loan, "agents": {}, "alerts": loan,
        "blame": loan | {"path": "/risk"}, "diff": loan | {"from": 0, "to": 2},
        "bisect": loan | {"expression": "state.risk > 1.0"}, "why": loan | {"version": 6},
        "impact": {"agent": "helper", "version": 1}, "conflicts": {"resource": "inventory"},
        "replicas": {"resource": "inventory"}, "verify": loan, "fleet/top-mutators": long_ago,
        "fleet/hot-paths": long_ago, "fleet/delta-sizes": long_ago,
    }  # fmt: skip
    found = {}
    for path, query in requests.items():
        with urllib.request.urlopen(f"{url}/v1/{path}?{urlencode(query)}") as response:
            found[path] = json.load(response)
    return found


def go_on():
    """Resume from the journal and from the server, and write more."""
    with statelog.Log(url, journal=folder / "journal", **route) as log:
        loan = log.agent("loan")
        loan.rollback(checkpoint="scored")
        loan.record({**loan.state, "risk": 0.5})
        search(log.agent("looper"), 3)
        assert log.flush(120)
    with statelog.Log(url, journal=folder / "unshipped", **route) as log:
        log.agent("east", resume="require").end()
        assert log.flush(120)
    history.sync(120)
    return [history.state("loan", path="/risk"), history.state("offline"), history.verify().ok]


print(json.dumps({"write": write, "read": read, "answers": answers, "go_on": go_on}[step]()))
