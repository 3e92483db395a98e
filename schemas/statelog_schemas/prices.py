"""What a model's tokens cost. The view `calls` works out the same from the table `prices`.

The prices are those that the genai-prices package carries with it, so nothing is fetched. Loading it takes
most of a second, and happens only once a call needs a price.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, time
from functools import cached_property, lru_cache
from importlib import metadata
from typing import Any, NamedTuple

from statelog_schemas.record.cause import Usage

DAY_SECONDS = 86_400
MODEL_NAME_LENGTH_MAX = 300
# These run a model on the user's own machines, where its maker's price does not apply.
_LOCAL_PROVIDERS = {"ollama", "ollama_chat", "vllm", "hosted_vllm", "lmstudio", "lm_studio", "llamacpp"}
_BEDROCK_ID = re.compile(r"([a-z]+\.)?(anthropic|amazon|meta|mistral|cohere)\.")


class Tariff(NamedTuple):
    """US dollars for a million tokens, and for a call. The other fields say when it applies."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    call: float = 0.0
    from_us: int = 0
    # Seconds of the UTC day. The range may wrap around midnight.
    from_second: int = 0
    to_second: int = DAY_SECONDS
    above_input_tokens: int = -1

    def applies(self, input_tokens: int, time_us: int) -> bool:
        after, before = (
            (second := time_us // 10**6 % DAY_SECONDS) >= self.from_second,
            second < self.to_second,
        )
        in_hours = (after or before) if self.to_second < self.from_second else (after and before)
        return in_hours and time_us >= self.from_us and input_tokens > self.above_input_tokens


@dataclass(frozen=True)
class Prices:
    """`own` are an operator's, each for a pattern in which * is any text. The first that fits is taken."""

    own: Sequence[tuple[str, Tariff]] = ()

    @cached_property
    def patterns(self) -> list[str]:
        """For each of `own`, an expression on a model's name that Python and ClickHouse read alike."""
        return [f"(?is)^{'.*'.join(map(re.escape, name.split('*')))}$" for name, _ in self.own]

    def cost_usd(self, model: str, usage: Usage, time_us: int) -> float | None:
        """None if the tokens or the model's price are unknown."""
        if usage.cost_usd is not None:
            return usage.cost_usd
        if usage.input_tokens is usage.output_tokens is None or len(model) > MODEL_NAME_LENGTH_MAX:
            return None
        own = (rate for (_, rate), fit in zip(self.own, self.patterns, strict=True) if re.match(fit, model))
        tokens = usage.input_tokens or 0
        if (rate := next(own, None)) is None:
            listed = reversed(listed_rates(model, usage.provider))
            if (rate := next((each for each in listed if each.applies(tokens, time_us)), None)) is None:
                return None
        read, written = usage.cache_read_tokens or 0, usage.cache_write_tokens or 0
        cached = read * rate.cache_read + written * rate.cache_write
        fresh = max(0, tokens - read - written) * rate.input + (usage.output_tokens or 0) * rate.output
        return (fresh + cached) / 1e6 + rate.call


def library_version() -> str:
    return metadata.version("genai-prices")


@lru_cache(maxsize=4096)
def listed_rates(model: str, provider: str) -> list[Tariff]:
    """The library's rates for a model, of which the last that applies counts. None for an unknown one."""
    from genai_prices.data_snapshot import get_snapshot

    if max(len(model), len(provider)) <= MODEL_NAME_LENGTH_MAX:
        for name, provider_id in _spellings(model.lower(), provider.lower()):
            try:
                return rates_of(get_snapshot().find_provider_model(name, None, provider_id, None)[1])
            except LookupError:
                continue
    return []


def _spellings(model: str, provider: str) -> Iterator[tuple[str, str | None]]:
    """Frameworks also write "openai/gpt-4o", "openai:gpt-4o" and "models/gemini-2.5-flash"."""
    prefix, *rest = re.split("[/:]", model, maxsplit=1)
    if not model or {prefix, provider} & _LOCAL_PROVIDERS:
        return
    if provider:
        yield model, provider
    if _BEDROCK_ID.match(model):
        yield model, "aws"
    yield model, None
    for name in rest:
        yield name, prefix
        yield name.rpartition("/")[2], None


def rates_of(model: Any) -> list[Tariff]:
    """For one of the library's models."""
    if not isinstance(model.prices, list):
        return _tiers(model.prices)
    rates = _tiers(model.prices[0].prices)
    for each in model.prices:
        when: dict[str, Any] = {}
        if day := getattr(each.constraint, "start_date", None):
            when = {"from_us": int(datetime.combine(day, time(), UTC).timestamp()) * 10**6}
        elif each.constraint is not None:
            when = {"from_second": _second(each.constraint.start_time)}
            when["to_second"] = _second(each.constraint.end_time)
        rates += [rate._replace(**when) for rate in _tiers(each.prices)]
    return rates


def _tiers(price: Any) -> list[Tariff]:
    given = {name: value for name, value in vars(price).items() if value is not None and name[0] != "_"}
    if given and not given.keys() & {"input_mtok", "output_mtok"}:
        return []  # It is priced by the image, or by the second.
    starts = {tier.start for value in given.values() for tier in getattr(value, "tiers", ())}

    def at(start: int, name: str, otherwise: float = 0.0) -> float:
        value = given.get(name, otherwise)
        reached = [tier.price for tier in getattr(value, "tiers", ()) if tier.start <= start]
        return float(reached[-1] if reached else getattr(value, "base", value))

    return [
        Tariff(
            input=(fresh := at(start, "input_mtok")),
            output=at(start, "output_mtok"),
            cache_read=at(start, "cache_read_mtok", fresh),
            cache_write=at(start, "cache_write_mtok", fresh),
            call=at(start, "requests_kcount") / 1000,
            above_input_tokens=start,
        )
        for start in (-1, *sorted(starts))
    ]


def _second(clock: time) -> int:
    moment = datetime.combine(datetime(2000, 1, 2), clock, clock.tzinfo or UTC)
    return int(moment.timestamp()) % DAY_SECONDS
