"""Masking the key names and paths that are marked as secret.

Release 0.1 masked just so. Importing a file again must make the records that it made, so what these classes
return must never change.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.masking.stretches import MASKED_TEXT
from statelog_schemas.state import jsontext, pointer, type_tags
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Op
from statelog_schemas.state.pointer import MISSING, Tokens

DEFAULT_SECRETS = (
    "api_key", "apikey", "x-api-key", "password", "authorization",
    "access_token", "refresh_token", "client_secret", "private_key",
)  # fmt: skip
# A shorter secret would match ordinary words in a traceback.
REMEMBERED_LENGTH_MIN = 6
REMEMBERED_MAX = 64

CONTAINER_TAGS = ("$sl:tuple", "$sl:deque:", type_tags.CODEC_PREFIX)
_QUOTED_OR_WORD = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|(?:(?:Bearer|Basic) )?[^\s,;&)}\]"']+)"""


class Secrets:
    """Key names, matched whole and in any case, and paths, which start with a slash and may hold `*`."""

    def __init__(self, marks: Iterable[str]) -> None:
        self.marks = tuple(marks)
        if not all(isinstance(mark, str) and mark for mark in self.marks):
            raise InvalidInput("A secret is a key name such as 'api_key', or a path such as '/user/ssn'.")
        self.keys = frozenset(mark.casefold() for mark in self.marks if not mark.startswith("/"))
        self.paths = [pointer.parse(mark) for mark in self.marks if mark.startswith("/")]
        self._members = tuple(f"{jsontext.dumps(key)}:" for key in self.keys)
        self._steps = tuple(f"/{pointer.escape(key)}/" for key in self.keys)
        # An insertion moves every later item of a list, so any index may come to be the marked one.
        self._reach = [["*" if token.isdigit() else token for token in path] for path in self.paths]
        self._touches_path = lru_cache(maxsize=1024)(self._reaches)

    def named_in(self, text: str) -> bool:
        """False if free text surely holds no secret key."""
        return any(map(text.casefold().__contains__, self.keys))

    def keyed_in(self, json_text: str) -> bool:
        """False if JSON text surely has no secret key."""
        return '":' in json_text and any(map(json_text.casefold().__contains__, self._members))

    def touched_by(self, ops: Sequence[Op]) -> bool:
        """False if the ops surely hold no secret, and move none."""
        for _, path, old, new in ops:
            if self._touches_path(path) or self.keyed_in(new) or self.keyed_in(old):
                return True
        return False

    def _reaches(self, path: str) -> bool:
        if any(map(f"{path}/".casefold().__contains__, self._steps)):
            return True
        return any(
            type_tags.PREFIX in path or pointer.overlaps(reach, pointer.parse(path)) for reach in self._reach
        )


class Masker:
    """Masks for one agent. It remembers the latest secrets that it saw, to strike them from free text."""

    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets
        self._seen: dict[str, None] = {}

    @property
    def learned(self) -> int:
        """Goes up when what was masked before is worth masking again, for a secret that is known only now."""
        return 0

    def state(self, live: Json, before: Json = MISSING, masked: Json = MISSING) -> Json:
        """The state with its secrets masked, sharing the parts that hold none.

        What it shares with an earlier state, `before`, is taken from that one's `masked` form.
        """
        return self._mask(live, self.secrets.paths, before, masked)

    def value(self, logged: Json) -> str:
        """JSON text for what is not state, such as a tool's input, with its strings masked as well."""
        text = jsontext.dumps(logged)
        if not self._seen and not self.secrets.paths and not self.secrets.named_in(text):
            return text
        return jsontext.dumps(self._mask_strings(self.state(logged)))

    def text(self, text: str) -> str:
        """Strike out known secrets, and whatever follows a secret key, as in `password=...`."""
        for secret in sorted(self._seen, key=len, reverse=True):
            text = text.replace(secret, MASKED_TEXT)
        if self.secrets.named_in(text):
            names = "|".join(map(re.escape, sorted(self.secrets.keys)))
            pattern = rf"""(?i)((?<![\w-])(?:{names})["']?\s*[:=]\s*)(?!\[masked]){_QUOTED_OR_WORD}"""
            text = re.sub(pattern, rf'\1"{MASKED_TEXT}"', text)
        return text

    def tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        keys = self.secrets.keys
        return {name: MASKED_TEXT if name.casefold() in keys else text for name, text in tags.items()}

    def _mask(self, node: Json, paths: list[Tokens], before: Json = MISSING, earlier: Json = MISSING) -> Json:
        if type(node) is not dict and type(node) is not list:
            return node
        if node is before:
            return earlier
        if type(before) is not type(node) and not paths and not self.secrets.keyed_in(jsontext.dumps(node)):
            return node
        if type(node) is dict and (tag := type_tags.tag_of(node)):
            if not tag.startswith(CONTAINER_TAGS):
                return node
            inner = self._mask(node[tag], paths_inside(paths, tag))
            return node if inner is node[tag] else {tag: inner}
        masked: Json = node
        for key, item in node.items() if type(node) is dict else enumerate(node):
            name = str(key)
            below = paths_below(paths, name) if paths else paths
            if () in below or name.casefold() in self.secrets.keys:
                self._remember(item)
                new = item if item is None or item == type_tags.MASKED else type_tags.MASKED
            else:
                new = self._mask(item, below, pointer.lookup(before, [name]), pointer.lookup(earlier, [name]))
            if new is not item:
                masked = node.copy() if masked is node else masked
                masked[key] = new
        return masked

    def _remember(self, secret: Json) -> None:
        if type(secret) is dict or type(secret) is list:
            for item in secret.values() if type(secret) is dict else secret:
                self._remember(item)
        elif type(secret) is str:
            for form in (secret, secret.removeprefix("Bearer ")):
                if len(form) >= REMEMBERED_LENGTH_MIN:
                    self._seen.pop(form, None)
                    self._seen[form] = None
            while len(self._seen) > REMEMBERED_MAX:
                del self._seen[next(iter(self._seen))]

    def _mask_strings(self, node: Json) -> Json:
        if type(node) is str:
            return self.text(node)
        if type(node) is list:
            return [self._mask_strings(item) for item in node]
        if type(node) is dict and type_tags.tag_of(node) not in type_tags.SCALAR_TAGS:
            return {key: self._mask_strings(item) for key, item in node.items()}
        return node


def paths_below(paths: list[Tokens], name: str) -> list[Tokens]:
    """The rest of each path that leads through this key. A path spells the integer key 7 as /7."""
    return [path[1:] for path in paths if path[0] in ("*", name, name.removeprefix(type_tags.KEY_PREFIX))]


def paths_inside(paths: list[Tokens], tag: str) -> list[Tokens]:
    """A path may name a value's tag, as those in the log do, or leave it out."""
    return [path[1:] if path[0] == tag and path[1:] else path for path in paths]
