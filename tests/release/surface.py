"""Prints, as JSON, all that a program could have been written against: names, flags and routes.

It runs under a release's interpreter and under today's, so it uses only what every release has.
Given a file with another run's output, it looks for that run's modules and names.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import sys
import typing
from pathlib import Path

import statelog
from statelog_server.cli import build

# Their names are public with their arguments, methods and fields. Every other module of `statelog`
# must keep its classes and functions.
DOCUMENTED = {
    "statelog": None,
    "statelog.history": None,
    "statelog.history.causality": ["InFlight", "Resolved", "Snapshot", "Step", "Trail"],
    "statelog.history.integrity": ["Erasure", "Expiry", "load_key", "verify_export", "verify_receipt"],
    "statelog.integrations.langgraph": None,
    "statelog_infra.local_cluster": ["LocalCluster"],
    "statelog_infra.local_kafka": ["LocalKafka"],
    "statelog_infra.topics": ["check_topics", "ensure_topics"],
    "statelog_processors": ["SpikeDetector"],
    "statelog_schemas.snapshots": ["Snapshot", "decode_snapshot"],
    "statelog_schemas.topics": ["KafkaSettings"],
}


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # A class that takes its constructor from a built-in one.
        return []
    listed = [{"name": each.name, "kind": each.kind.name, "default": default_of(each)} for each in found]
    unpacked = [each.annotation for each in found if typing.get_origin(each.annotation) is typing.Unpack]
    keywords = [name for each in unpacked for name in typing.get_args(each)[0].__optional_keys__]
    return listed + [{"name": name, "kind": "KEYWORD_ONLY", "default": "None"} for name in keywords]


def default_of(parameter):
    if parameter.default is parameter.empty:
        return None
    return repr(parameter.default) if isinstance(parameter.default, str | int | float | None) else "an object"


def described(value):
    if not inspect.isclass(value):
        return {"parameters": parameters(value) if callable(value) else []}
    ours = [base for base in value.__mro__ if base.__module__.startswith("statelog")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    members = {name: getattr(value, name) for name in names}
    members = {name: parameters(each) if inspect.isfunction(each) else [] for name, each in members.items()}
    if dataclasses.is_dataclass(value):
        members |= {field.name: [] for field in dataclasses.fields(value)}
    found = {"members": members, "tuple": getattr(value, "_fields", None)}
    if issubclass(value, BaseException):
        found["caught_as"] = [base.__name__ for base in value.__mro__]
    # Users are handed these, and never make them.
    return found | {"parameters": [] if value in (statelog.Agent, statelog.Replica) else parameters(value)}


def documented():
    found = {}
    for name, names in DOCUMENTED.items():
        module = importlib.import_module(name)
        found |= {f"{name}.{each}": described(getattr(module, each)) for each in names or module.__all__}
    return found


def own_names():
    """The classes and functions of each module of the SDK that has no underscore."""
    found = {}
    for _, name, _ in pkgutil.walk_packages(statelog.__path__, "statelog."):
        if "._" not in name:
            members = vars(importlib.import_module(name)).items()
            own = (key for key, each in members if getattr(each, "__module__", None) == name)
            found[name] = sorted(key for key in own if not key.startswith("_"))
    return found


def still_there(wanted):
    return {
        name: [each for each in names if hasattr(importlib.import_module(name), each)]
        for name, names in wanted.items()
    }


def commands(command, words="statelog"):
    options = {
        spelling: {"variable": each.envvar, "flag": each.is_flag, "required": each.required}
        for each in command.params
        if each.param_type_name == "option"
        for spelling in (*each.opts, *each.secondary_opts)
    }
    arguments = [each.required for each in command.params if each.param_type_name == "argument"]
    found = {words: {"options": options, "arguments": arguments}}
    for name, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{words} {name}")
    return found


if __name__ == "__main__":
    modules = (
        still_there(json.loads(Path(sys.argv[1]).read_text())["modules"]) if sys.argv[1:] else own_names()
    )
    print(json.dumps({"documented": documented(), "modules": modules, "commands": commands(build())}))
