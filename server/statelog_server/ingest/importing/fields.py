"""The fields that several formats share, read with a clear error."""

import json
from typing import Any, TypeVar

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.cause import Usage
from statelog_schemas.times import parse_time

T = TypeVar("T")

TIME_KEYS = ("time", "timestamp", "created_at", "created", "ts")
_NAMES: dict[Any, str] = {dict: "an object", list: "a list", str: "a string"}


def typed(holder: Any, key: str, kind: type[T]) -> T:
    """A field of some type. One that is absent or null is empty."""
    if type(holder) is not dict:
        raise InvalidInput("Expected an object.")
    if (value := holder.get(key)) is None:
        return kind()
    if not isinstance(value, kind):
        raise InvalidInput(f'"{key}" must be {_NAMES[kind]}.')
    return value


def name_of(holder: dict[str, Any], *keys: str) -> str:
    """The first of some fields that holds an id."""
    return next((str(holder[key]) for key in keys if type(holder.get(key)) in (str, int)), "")


def timed(holder: dict[str, Any], unit_us: int | None = None) -> dict[str, Any]:
    """The Record's fields for a time. A number is seconds, or milli-, micro- or nanoseconds by its size."""
    value = next((holder[key] for key in TIME_KEYS if holder.get(key) not in (None, "")), None)
    if value is None:
        return {}
    if type(value) is str and not value.strip().replace(".", "", 1).isdecimal():
        return {"time_us": parse_time(value, 0)}
    if type(value) not in (int, float, str) or not 0 <= (number := float(str(value))) < 1e19:
        raise InvalidInput(f"{str(value)[:40]!r} is not a time.")
    if unit_us is None and number < 1e8:
        raise InvalidInput(f"{value!r} is too small for a time since 1970. Write it in ISO 8601.")
    scale = unit_us or next(scale for scale in (1e6, 1e3, 1, 1e-3) if number * scale < 1e17)
    return {"time_us": round(number * scale)}


def embedded(text: Any) -> Any:
    """What a string of JSON holds, or else the value itself."""
    try:
        return json.loads(text) if type(text) is str else text
    except (ValueError, RecursionError):
        return text


def time_of(holder: dict[str, Any], unit_us: int | None = None) -> int | None:
    return timed(holder, unit_us).get("time_us")


def dig(value: Any, *path: str | int) -> Any:
    """What lies at a path of keys and indexes, or None. It is for details that a file need not have."""
    for step in path:
        if type(value) is dict:
            value = value.get(step)
        elif type(value) is list and type(step) is int and -len(value) <= step < len(value):
            value = value[step]
        else:
            return None
    return value


def text_at(value: Any, *path: str | int) -> str:
    return found if type(found := dig(value, *path)) is str else ""


def objects(holder: Any, key: str) -> list[dict[str, Any]]:
    """A field that lists objects."""
    listed = typed(holder, key, list)
    if not all(type(each) is dict for each in listed):
        raise InvalidInput(f'"{key}" must list objects.')
    return listed


def first_of(holder: dict[str, Any], *keys: str) -> Any:
    return next((holder[key] for key in keys if holder.get(key) is not None), None)


def text_of(content: Any) -> str:
    """The text of a message's content, which is a string or a list of blocks. Reasoning is left out."""
    texts = (_block_text(block) for block in (content if type(content) is list else [content]))
    return "\n".join(filter(None, texts))


def plain(content: Any) -> Any:
    """Content that is nothing but blocks of text, as one string. Any other is given back as it is."""
    blocks = content if type(content) is list else [content]
    only_text = blocks and all(text_at(each, "type").endswith("text") for each in blocks)
    return text_of(content) if only_text else content


def _block_text(block: Any) -> str:
    if dig(block, "thought") is True or text_at(block, "type").startswith("reasoning"):
        return ""
    return block if type(block) is str else text_at(block, "text") or text_at(block, "refusal")


def failure(content: Any) -> str:
    """The error of a call that is known to have failed. It is never empty."""
    if content is None or (content := plain(content)) == "":
        return "The call failed."
    return content if type(content) is str else json.dumps(content, ensure_ascii=False)


def exit_failure(code: Any, output: Any) -> str:
    """The error of a command, or "" if its exit code is 0 or unknown."""
    return f"Exit code {code}\n{text_of(output)}".rstrip() if type(code) is int and code else ""


def total(*counts: Any) -> int | None:
    """The sum of those that are counts, or None if none is."""
    known = [each for each in counts if type(each) is int]
    return sum(known) if known else None


def usage_of(figures: Any, provider: Any = "", **known: Any) -> Usage | None:
    """Tokens as OpenAI's two APIs, Anthropic, LiteLLM, OpenRouter and Codex report them."""

    def figure(*paths: str) -> Any:
        return next((found for path in paths if (found := dig(figures, *path.split("."))) is not None), None)

    # Anthropic alone leaves the cached tokens out of its input_tokens.
    apart = figure("cache_read_input_tokens"), figure("cache_creation_input_tokens")
    found = {
        "input_tokens": figure("prompt_tokens") or total(figure("input_tokens", "prompt_tokens"), *apart),
        "output_tokens": figure("completion_tokens", "output_tokens"),
        "cache_read_tokens": figure(
            "cache_read_input_tokens",
            "prompt_tokens_details.cached_tokens",
            "input_tokens_details.cached_tokens",
            "cached_input_tokens",
            "cached_tokens",
            "cache_read_tokens",
        ),
        "cache_write_tokens": figure(
            "cache_creation_input_tokens",
            "input_tokens_details.cache_write_tokens",
            "cache_write_input_tokens",
            "cache_write_tokens",
        ),
        # Tools write a cost of 0 for a model whose price they do not know.
        "cost_usd": figure("cost_usd", "cost") or None,
    }
    found |= {name: value for name, value in known.items() if value is not None}
    return usage if (usage := Usage.reported(provider, **found)).known() else None
