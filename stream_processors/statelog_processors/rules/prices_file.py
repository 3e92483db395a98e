"""An operator's own prices for models. docs/investigate/calls.md shows the file."""

from pathlib import Path

from statelog_processors.rules.source import Source, parse, read_file
from statelog_schemas.prices import MODEL_NAME_LENGTH_MAX, Prices, Tariff

# More stars could make matching a name slow.
STARS_MAX = 3


def load_prices(path: Path | None) -> Prices:
    """Raises RulesError, with the place of the mistake."""
    if path is None:
        return Prices()
    models = parse(read_file(path), str(path), None).fields("prices")["prices"]
    own = [(_pattern(name), _rate(given.within(f'model "{name.text()}"'))) for name, given in models.pairs()]
    # A name that is written out goes before any pattern.
    return Prices(sorted(own, key=lambda each: "*" in each[0]))


def _pattern(name: Source) -> str:
    if len(text := name.text()) > MODEL_NAME_LENGTH_MAX or text.count("*") > STARS_MAX:
        raise name.mistake(f"a name has at most {MODEL_NAME_LENGTH_MAX} characters and {STARS_MAX} stars")
    return text


def _rate(source: Source) -> Tariff:
    fields = source.fields("input", "output", optional=["cache_read", "cache_write", "call"])
    given = {name: value.number() for name, value in fields.items()}
    fresh = given["input"]
    cached = given.get("cache_read", fresh), given.get("cache_write", fresh)
    return Tariff(fresh, given["output"], *cached, given.get("call", 0.0))
