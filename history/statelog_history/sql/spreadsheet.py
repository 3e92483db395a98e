"""A result as CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
import re
from typing import Any

# A spreadsheet runs a cell that starts like this as a formula, unless it is only a number.
_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@＝＋－＠]")
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class _Digits(str):
    """A number as ClickHouse spelled it. A float would round a long Decimal."""


def to_csv(result: bytes) -> bytes:
    """Turn ClickHouse's JSONCompact into RFC 4180. NULL is an empty cell, and an array or map is JSON."""
    document = json.loads(result, parse_float=_Digits)
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(_cell(column["name"]) for column in document["meta"])
    writer.writerows(map(_cell, row) for row in document["data"])
    return output.getvalue().encode()


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
    return "" if value is None else _json(value)


def _json(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(key)}: {_json(item)}" for key, item in value.items()) + "}"
    return value if isinstance(value, _Digits) else json.dumps(value, ensure_ascii=False)
