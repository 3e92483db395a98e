"""Keeps the module paths of release 0.1 importable, although their code now lives elsewhere.

A module is looked up only when a program asks for it, so this costs `import statelog` nothing.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each old module of `statelog`, the modules in which its names are now.
MODULES = {
    **{name: [f"statelog._state.{name}"] for name in ("drafts", "shadow", "typed", "views")},
    **{
        name: [f"statelog._write.{name}"]
        for name in ("blocks", "causal", "crash", "process", "replica", "turns", "undoing", "writer")
    },
    **{
        name: [f"statelog._delivery.{name}"]
        for name in ("database", "journal", "locks", "past", "retention", "shipper", "transports")
    },
    "masking": ["statelog_schemas.record.masking"],
    "rebase": ["statelog_schemas.merge.three_way"],
}
_RENAMED = {("journal", "Row"): "JournalRow", ("rebase", "rebase"): "merge"}


class _Importer:
    """Python asks it last, for modules that no file defines."""

    def find_spec(self, fullname: str, *_: object) -> ModuleSpec | None:
        package, _dot, name = fullname.partition(".")
        return ModuleSpec(fullname, self) if package == "statelog" and name in MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.partition(".")[2]
        names: dict[str, Any] = {}
        for new in MODULES[old]:
            names |= vars(importlib.import_module(new))
        names |= {then: names[now] for (where, then), now in _RENAMED.items() if where == old}
        vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})


def install() -> None:
    sys.meta_path.append(_Importer())
