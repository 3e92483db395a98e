"""Rules of the code's layout that the import linter cannot check."""

import ast
import tomllib
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_modules_define_a_class_of_the_same_name():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"][
        "wheel"
    ]
    places = defaultdict(list)
    for file in (file for package in packages["packages"] for file in (ROOT / package).rglob("*.py")):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(str(file.relative_to(ROOT)))
    assert "Record" in places
    assert {name: files for name, files in places.items() if len(files) > 1} == {}
