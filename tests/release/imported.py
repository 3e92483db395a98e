"""Prints what importing these files makes: for each, how many records, and a digest of their bytes."""

import hashlib
import importlib
import json
import sys
from pathlib import Path


def module(*names):
    """The first that this installation has."""
    for name in names[:-1]:
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    return importlib.import_module(names[-1])


importer = module("statelog_server.ingest.importing.importer", "statelog_server.importing.importer")
masking = module("statelog_schemas.record.masking", "statelog.masking")


def imported(path):
    tips = []
    options = importer.Options(masking.Secrets(masking.DEFAULT_SECRETS))
    with path.open("rb") as source:
        importer.Builder(options, tips.append, lambda problem: None).read(source, path.name, path.stem)
    return [len(tips), hashlib.sha256(b"".join(tip.message for tip in tips)).hexdigest()]


if __name__ == "__main__":
    print(json.dumps({name: imported(Path(name)) for name in sys.argv[1:]}))
