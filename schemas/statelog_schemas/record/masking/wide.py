"""Wide masking: the usual spellings of secret names, secrets inside text, and patterns.

A masked state has the shape of the live one: lists keep their lengths, and objects their number of keys.
So what a state shares with the one before is taken from that one's masked form, and is not searched again.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import compress, repeat
from operator import is_not

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.masking.keyed import KeyedFinder
from statelog_schemas.record.masking.marked import DEFAULT_SECRETS, Masker, Secrets, paths_below, paths_inside
from statelog_schemas.record.masking.memory import SecretMemory
from statelog_schemas.record.masking.names import SecretNames
from statelog_schemas.record.masking.pairs import paired_places
from statelog_schemas.record.masking.patterns import Patterns
from statelog_schemas.record.masking.streams import Streams
from statelog_schemas.record.masking.stretches import MASKED_TEXT
from statelog_schemas.record.masking.text import TextMasker
from statelog_schemas.state import jsontext, type_tags, values
from statelog_schemas.state.diff import changed_spans, shared_ends
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING, Tokens

_DEFAULT_ENDING = re.compile(rf'":(?<=(?i:{"|".join(sorted({name[-3:] for name in DEFAULT_SECRETS}))})":)')
_VARIANTS_MAX = 64
# Of an object with more keys, only those that have changed are looked at one by one.
_NARROW_KEYS_MAX = 32


class WideSecrets(Secrets):
    """Marks, and what else to mask.

    `usual` adds the usual names of secrets, except those in `exempt`. Without `in_state`, a state has only
    its marks masked, and the rest applies to causes, errors, tags and metadata.
    """

    def __init__(
        self,
        marks: Iterable[str],
        *,
        usual: bool = True,
        exempt: Collection[str] = (),
        patterns: Patterns | None = None,
        in_state: bool = True,
    ) -> None:
        super().__init__(marks)
        if not all(isinstance(name, str) and name and not name.startswith("/") for name in exempt):
            raise InvalidInput("What is no secret is given as a key name, such as 'share_token'.")
        self.usual, self.exempt, self.in_state = usual, exempt, in_state
        self.patterns = patterns or Patterns()
        self.names = SecretNames(self.keys, usual, {name.casefold() for name in exempt})
        self.keyed = KeyedFinder(self.names, usual)
        self._has_only_defaults = self.keys <= set(DEFAULT_SECRETS)
        self._variants: dict[tuple[frozenset[str], bool], WideSecrets] = {}

    def keyed_in(self, json_text: str) -> bool:
        # A quicker way to the same answer, which pays for the SDK's watch for secrets that are not marked.
        if '":' not in json_text or (self._has_only_defaults and not _DEFAULT_ENDING.search(json_text)):
            return False
        return super().keyed_in(json_text)

    def with_marks(self, marks: Collection[str], in_state: bool = False) -> "WideSecrets":
        """The same with more marks. `in_state` can only turn that on."""
        in_state = in_state or self.in_state
        if not marks and in_state == self.in_state:
            return self
        key = (frozenset(Secrets(marks).marks), in_state)
        if (found := self._variants.get(key)) is None:
            if len(self._variants) >= _VARIANTS_MAX:
                self._variants.clear()
            found = self._variants[key] = WideSecrets(
                [*self.marks, *marks],
                usual=self.usual,
                exempt=self.exempt,
                patterns=self.patterns,
                in_state=in_state,
            )
        return found


def masker_for(secrets: Secrets, memory: SecretMemory | None = None) -> Masker:
    return WideMasker(secrets, memory) if isinstance(secrets, WideSecrets) else Masker(secrets)


class WideMasker(Masker):
    """Masks for one agent. Its `memory` may outlive it, and be shared with related agents."""

    secrets: WideSecrets

    def __init__(self, secrets: WideSecrets, memory: SecretMemory | None = None) -> None:
        super().__init__(secrets)
        self.memory = memory or SecretMemory()
        self._texts = TextMasker(secrets.names, secrets.keyed, secrets.patterns, self.memory)
        self.streams = Streams(self._texts)

    @property
    def learned(self) -> int:
        return self.memory.count

    def state(self, live: Json, before: Json = MISSING, masked: Json = MISSING) -> Json:
        if not self.secrets.in_state:
            return super().state(live, before, masked)
        return self._settled(live, before, masked)

    def value(self, logged: Json) -> str:
        text = jsontext.dumps(logged)
        if not self.secrets.paths and not self._texts.may_change(text):
            return text
        masked = self._settled(logged, MISSING, MISSING)
        return text if masked is logged else jsontext.dumps(masked)

    def text(self, text: str) -> str:
        return self._settled(text, MISSING, MISSING)  # type: ignore[no-any-return]

    def tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        texts, secrecy = self._texts, self.secrets.names.secrecy
        return {
            name: MASKED_TEXT if texts.hides(secrecy(name), text) else texts.masked(text)
            for name, text in tags.items()
        }

    def restored(self, live: Json, logged: Json, target: Json) -> Json:
        """The live form of `target`: it has what `live` has wherever it equals `logged`, its masked form."""
        if live is logged:
            return target
        if jsontext.same(logged, target):
            return live
        if type(live) is type(logged) is type(target) is list:
            items, position = [], 0
            for start, end, new_start, new_end in changed_spans(logged, target):
                items += live[position:start]
                new, position = target[new_start:new_end], end
                is_paired = end - start == len(new)
                items += map(self.restored, live[start:end], logged[start:end], new) if is_paired else new
            return items + live[position:]
        if type(live) is type(logged) is type(target) is dict and logged != type_tags.MASKED:
            own = {shown: key for key, shown in self._renamed(live).items() if key not in logged}
            keys = {shown: own.get(shown, shown) for shown in target}
            return {
                key: self.restored(live[key], logged[shown], target[shown])
                if key in live and shown in logged
                else target[shown]
                for shown, key in keys.items()
            }
        return target

    def _remember(self, secret: Json) -> None:
        self._texts.remember(secret)

    def _settled(self, node: Json, before: Json, earlier: Json) -> Json:
        """A value may be quoted before the place that shows it to be a secret. That takes a second walk."""
        count = self.memory.count
        masked = self._walk(node, self.secrets.paths, before, earlier)
        return masked if count == self.memory.count else self._walk(node, self.secrets.paths, before, earlier)

    def _walk(self, node: Json, paths: list[Tokens], before: Json, earlier: Json) -> Json:
        """The masked form of `node`, which takes the place of `before`. That was masked as `earlier`."""
        kind, streams = type(node), self.streams
        if kind is not str and kind is not dict and kind is not list:
            return node
        if kind is not type(before) or kind is not type(earlier) or earlier == type_tags.MASKED:
            before = earlier = MISSING
        elif node is before or (not paths and jsontext.same(node, before)):
            if earlier is before:
                return node
            if not streams.due:
                return earlier
            if kind is str:
                return streams.completed(node) if hash(node) in streams.due else earlier
        if kind is str:
            if before is MISSING:
                return self._texts.masked(node)
            if node == before:
                return earlier
            masked = streams.changed(node, before, earlier)
            if before is earlier and masked != earlier:
                self._texts.recall(masked, earlier)
            return masked
        may_skip = before is MISSING and not paths and not self.secrets.patterns
        if may_skip and not self._texts.may_change(jsontext.dumps(node)):
            return node
        if kind is list:
            return self._list(node, paths, before, earlier)
        if tag := type_tags.tag_of(node):
            return self._tagged(node, tag, paths, before, earlier)
        return self._dict(node, paths, before, earlier)

    def _list(self, node: list[Json], paths: list[Tokens], before: Json, earlier: Json) -> Json:
        if before is MISSING or len(before) != len(earlier):
            before = earlier = []
        # With a path to an index, or a secret's name beside it, an item that has moved may now be a secret.
        paired = paired_places(node, self.secrets.names)
        by_place = bool(paired) or any(path[0] != "*" or len(path) == 1 for path in paths)
        start, kept = (0, 0) if by_place or self.streams.due else shared_ends(before, node)
        end, old_end = len(node) - kept, len(before) - kept
        places = {} if by_place else {id(before[place]): place for place in range(start, old_end)}
        middle = []
        for place in range(start, end):
            item, below = node[place], paths_below(paths, str(place)) if paths else paths
            was = places.get(id(item), place if place < old_end else None)
            if () in below or place in paired:
                middle.append(self._hidden(item))
            elif was is None:
                middle.append(self._walk(item, below, MISSING, MISSING))
            else:
                middle.append(self._walk(item, below, before[was], earlier[was]))
        if (earlier is before or not start + kept) and not any(map(is_not, middle, node[start:end])):
            return node
        return earlier[:start] + middle + earlier[old_end:]

    def _dict(self, node: dict[str, Json], paths: list[Tokens], before: Json, earlier: Json) -> Json:
        if before is MISSING:
            before = earlier = {}
        was_shown = {} if earlier is before or before.keys() == earlier.keys() else self._renamed(before)
        keys: Iterable[str] = node
        if earlier is before and len(node) > _NARROW_KEYS_MAX and not paths:
            changed = compress(node, map(is_not, node.values(), map(before.get, node, repeat(MISSING))))
            marked = compress(node, map(self.secrets.keys.__contains__, map(str.casefold, node)))
            keys = dict.fromkeys((*changed, *marked))
        if (paired := paired_places(node, self.secrets.names)) and keys is not node:
            keys = dict.fromkeys((*keys, *paired))
        masked, has_masked_key = node, bool(was_shown)
        for key in keys:
            item, below = node[key], paths_below(paths, key) if paths else paths
            old, secrecy = before.get(key, MISSING), self.secrets.names.secrecy(key)
            if () in below or secrecy == "marked" or key in paired:
                new = self._hidden(item)
            elif secrecy and self._texts.hides(secrecy, item):
                new = self._emptied(item)
            else:
                new = self._walk(item, below, old, earlier.get(was_shown.get(key, key), MISSING))
            if new is not item:
                masked = node.copy() if masked is node else masked
                masked[key] = new
            has_masked_key = has_masked_key or (old is MISSING and self._texts.masked_key(key) is not key)
        if has_masked_key and (shown := self._renamed(node)):
            return {shown.get(key, key): item for key, item in masked.items()}
        return masked

    def _tagged(self, node: Json, tag: str, paths: list[Tokens], before: Json, earlier: Json) -> Json:
        if tag == "$sl:str":
            text = values.decode(node)
            return node if (masked := self._texts.masked(text)) is text else values.encode(masked)
        if tag in type_tags.SCALAR_TAGS:
            return node
        is_alike = type_tags.tag_of(before) == tag == type_tags.tag_of(earlier)
        old, shown = (before[tag], earlier[tag]) if is_alike else (MISSING, MISSING)
        inner = self._walk(node[tag], paths_inside(paths, tag), old, shown)
        return node if inner is node[tag] else {tag: inner}

    def _hidden(self, secret: Json) -> Json:
        self._texts.remember(secret)
        return secret if secret is None or secret == type_tags.MASKED else type_tags.MASKED

    def _emptied(self, secret: Json) -> Json:
        """With every value masked. Lists and objects keep their shape, so that a patch can reach inside."""
        if type(secret) is list:
            items = [*map(self._emptied, secret)]
            return items if any(map(is_not, items, secret)) else secret
        if type_tags.is_object(secret):
            shown = self._renamed(secret)
            members = {shown.get(key, key): self._emptied(item) for key, item in secret.items()}
            return members if shown or any(map(is_not, members.values(), secret.values())) else secret
        is_blank = secret is None or type(secret) is bool or secret in ("", type_tags.MASKED)
        return secret if is_blank else type_tags.MASKED

    def _renamed(self, node: dict[str, Json]) -> dict[str, str]:
        """The keys that are masked themselves, with what stands for each. Equal markers are numbered."""
        found = {key: shown for key in node if (shown := self._texts.masked_key(key)) is not key}
        taken, counts = set(node), dict[str, int]()
        for key in sorted(found):
            shown = marker = found[key]
            while shown in taken:
                counts[marker] = counts.get(marker, 1) + 1
                shown = f"{marker} {counts[marker]}"
            taken.add(shown)
            found[key] = shown
        return found
