"""Audit queries to start from. cookbook.sql is their one source."""

import re
from importlib import resources
from typing import NamedTuple


class Recipe(NamedTuple):
    name: str
    question: str
    sql: str


def recipes() -> list[Recipe]:
    text = (resources.files(__package__) / "cookbook.sql").read_text(encoding="utf-8")
    return [Recipe._make(found) for found in re.findall(r"(?ms)^-- ([a-z-]+): (.*?)\n(.*?);$", text)]
