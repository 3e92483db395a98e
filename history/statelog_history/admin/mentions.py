"""Where the texts that an erasure looks for remain, and how its receipt says so without holding them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, islice

from statelog_history.integrity.scan import among
from statelog_history.queries.text_pattern import TextPattern
from statelog_history.queries.text_search import find_text
from statelog_history.reader import Reader
from statelog_schemas.proofs.receipts import Mention
from statelog_sinks.clickhouse.engine import bind

# For each text. Together they keep a receipt well within its limit.
AGENTS_MAX = 1_000
PLACES_PER_AGENT_MAX = 5
PATH_LENGTH_MAX = 200

# The first lone surrogate. No stored string and no text holds one.
_STAND_IN = 0xD800


class SoughtTexts:
    """The texts go by their numbers, from 1."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._patterns = [TextPattern(text) for text in texts]

    def find(self, reader: Reader, erased: Sequence[str]) -> tuple[list[Mention], list[str]]:
        """Their places in what an erasure of these agents leaves, and a sentence on each, without ids."""
        others = f"NOT {among(erased)}"
        staying = bind("NOT arrayExists(name -> name IN %(agents)s, related)", {"agents": list(erased)})
        mentions: list[Mention] = []
        sentences = []
        for number, pattern in enumerate(self._patterns, 1):
            holders = groupby(find_text(reader, pattern, others, staying), lambda hit: hit.agent_id)
            count = 0
            for _, hits in islice(holders, AGENTS_MAX):
                count += 1
                mentions += (
                    Mention(number, hit.agent_id, hit.version, hit.part, hit.path, hit.on_branch)
                    for hit in islice(hits, PLACES_PER_AGENT_MAX)
                )
            sentences.append(_sentence(number, count, has_more=next(holders, None) is not None))
        return mentions, sentences

    def hidden(self, mention: Mention) -> Mention:
        """An id or a key may be the very text."""
        path = self._hidden(mention.path)[:PATH_LENGTH_MAX]
        return replace(mention, agent_id=self._hidden(mention.agent_id), path=path)

    def are_in(self, name: str) -> bool:
        return any(pattern.excerpt(name) for pattern in self._patterns)

    def _hidden(self, name: str) -> str:
        # Lone surrogates stand in at first, so that no text is found in the stand-in for another.
        for number, pattern in enumerate(self._patterns, 1):
            name = pattern.replaced(name, chr(_STAND_IN + number))
        return name.translate({_STAND_IN + n: f"[text {n}]" for n in range(1, len(self._patterns) + 1)})


def _sentence(number: int, agents: int, has_more: bool) -> str:
    if not agents:
        return f"Text {number} was looked for, and is in no other agent's records or alerts."
    count = f"more than {agents:,}" if has_more else f"{agents:,}"
    return f"Text {number} remains in the records or alerts of other agents ({count}), until they are erased."
