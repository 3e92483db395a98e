"""Every name, flag and route of the first release is still there, and takes what it took."""

import json
from pathlib import Path

import pytest

from tests.support.release import TODAY
from tests.support.server import Server

SURFACE = Path(__file__).with_name("surface.py")

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def surfaces(release, tmp_path_factory):
    then = release.run(SURFACE)
    (file := tmp_path_factory.mktemp("surface") / "then.json").write_text(json.dumps(then))
    return then, TODAY.run(SURFACE, file)


def call_breaks(then, now):
    """The ways in which a call that fitted the parameters `then` could mean something else `now`."""
    by_name = {each["name"]: each for each in now}
    for place, old in enumerate(then):
        new = by_name.get(old["name"])
        if old["kind"].startswith("VAR_"):
            if old["kind"] not in [each["kind"] for each in now]:
                yield f"*{old['name']} is gone"
        elif new is None:
            yield f"{old['name']} is gone"
        elif old["kind"] != "KEYWORD_ONLY" and (now.index(new) != place or new["kind"] != old["kind"]):
            yield f"{old['name']} has moved"
        elif old["default"] not in (None, new["default"]):
            yield f"{old['name']} has another default"
    for name in by_name.keys() - {each["name"] for each in then}:
        if by_name[name]["default"] is None and not by_name[name]["kind"].startswith("VAR_"):
            yield f"{name} is new and required"


def test_documented_names_take_the_same_calls(surfaces):
    then, now = (each["documented"] for each in surfaces)
    assert "mutate" in then["statelog.Agent"]["members"]
    assert then.keys() - now.keys() == set()
    breaks = []
    for name, old in then.items():
        new = now[name]
        if old["parameters"]:
            breaks += [f"{name}: {each}" for each in call_breaks(old["parameters"], new["parameters"])]
        for member, parameters in old.get("members", {}).items():
            if member not in new["members"]:
                breaks.append(f"{name}.{member} is gone")
            else:
                breaks += [
                    f"{name}.{member}: {each}" for each in call_breaks(parameters, new["members"][member])
                ]
        if old.get("tuple") not in (None, new.get("tuple")):
            breaks.append(f"{name} unpacks differently")
        if lost := set(old.get("caught_as", ())) - set(new.get("caught_as", ())):
            breaks.append(f"{name} is no longer caught as {lost}")
    assert breaks == []


def test_every_module_of_the_sdk_still_imports_with_its_names(surfaces):
    then, now = (each["modules"] for each in surfaces)
    assert "Http" in then["statelog.http"]
    assert now == then


def test_commands_take_the_same_flags_and_variables(surfaces):
    then, now = (each["commands"] for each in surfaces)
    assert "--kafka-prefix" in then["statelog serve"]["options"]
    assert then.keys() - now.keys() == set()
    for words, old in then.items():
        options, arguments = now[words]["options"], now[words]["arguments"]
        assert {name: options.get(name) for name in old["options"]} == old["options"], words
        assert [name for name in options.keys() - old["options"].keys() if options[name]["required"]] == []
        assert len(arguments) >= len(old["arguments"]), words
        assert sum(arguments) <= sum(old["arguments"]), words


def inputs_of(server):
    """For each operation: its parameters and the members of its JSON body, and whether each is required."""
    document, found = server.http.json("/openapi.json"), {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            inputs = {
                f"{each['in']} {each['name']}": each["required"] for each in operation.get("parameters", ())
            }
            content = operation.get("requestBody", {}).get("content", {})
            if name := content.get("application/json", {}).get("schema", {}).get("$ref"):
                body = document["components"]["schemas"][name.rpartition("/")[2]]
                inputs |= {f"body {each}": each in body.get("required", ()) for each in body["properties"]}
            found[method, path] = inputs
    return found


def test_routes_take_the_same_requests(release, tmp_path):
    with release.server(tmp_path / "then") as old, Server(tmp_path / "now") as new:
        then, now = inputs_of(old), inputs_of(new)
    assert "body expected_version" in then["post", "/v1/mutations"]
    assert then.keys() - now.keys() == set()
    for route, old_inputs in then.items():
        assert old_inputs.keys() - now[route].keys() == set(), route
        assert [name for name, needed in now[route].items() if needed and not old_inputs.get(name)] == [], (
            route
        )
