"""Finds the secrets whose name stands beside them, and is not their key. These are the usual shapes:

{"name": "DB_PASSWORD", "value": "..."}    a container's environment, a form's field
["Authorization", "..."]                   a header
["psql", "--password", "..."]              a command's arguments
"""

from collections.abc import Iterator
from typing import Any

from statelog_schemas.record.masking.names import SecretNames, is_no_identifier, looks_like_credential
from statelog_schemas.state.jsontext import Json

# A longer list is no command, and is not read again each time that it grows.
ARGUMENTS_MAX = 100

_NAME_KEYS = {"value": ("name", "key"), "Value": ("Name", "Key"), "ParameterValue": ("ParameterKey",)}


def paired_places(node: Json, names: SecretNames) -> list[Any]:
    """The keys of an object, or the indexes of a list, at which it has such a secret."""
    if type(node) is dict:
        return [
            key
            for key, name_keys in _NAME_KEYS.items()
            if key in node and any(_is_secret(node.get(each), node[key], names) for each in name_keys)
        ]
    if type(node) is not list or not 2 <= len(node) <= ARGUMENTS_MAX or type(node[0]) is not str:
        return []
    if len(node) == 2 and not node[0].startswith("--"):
        # It may as well be a list of two names, such as ["password", "email"].
        return [1] if _is_secret(node[0], node[1], names) and is_no_identifier(node[1]) else []
    return [
        place
        for place, flag in enumerate(node[:-1], 1)
        if type(flag) is str
        and flag.startswith("--")
        and _is_secret(flag[2:], node[place], names)
        and not node[place].startswith("-")
    ]


def paired_values(value: Json, names: SecretNames) -> Iterator[str]:
    """Every such secret in a value, at any depth."""
    waiting = [value]
    while waiting:
        if type(node := waiting.pop()) is dict or type(node) is list:
            yield from (node[place] for place in paired_places(node, names))
            waiting += node.values() if type(node) is dict else node


def _is_secret(name: Json, value: Json, names: SecretNames) -> bool:
    if type(name) is not str or type(value) is not str or not value:
        return False
    secrecy = names.secrecy(name)
    return looks_like_credential(value) if secrecy == "maybe" else bool(secrecy)
