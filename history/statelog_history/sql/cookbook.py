"""Audit queries to start from. cookbook.sql is their one source."""

import re
from importlib import resources

from statelog_schemas.api.sql import Recipe


def recipes() -> list[Recipe]:
    text = (resources.files(__package__) / "cookbook.sql").read_text(encoding="utf-8")
    found = re.findall(r"(?ms)^-- ([a-z-]+): (.*?)\n(.*?);$", text)
    return [Recipe(name=name, question=question, sql=sql) for name, question, sql in found]
