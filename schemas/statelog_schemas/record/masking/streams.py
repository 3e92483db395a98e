"""Masks a string that grows from record to record, so that no match gets into the log in pieces.

Two things guard its end. If that is clearly the first part of a match, such as "ada@exa", it is masked. And a
writer that keeps the live state holds back whatever could still become a match, such as the last word, until
more text shows that it is none, or the string has stopped growing.
"""

from functools import partial

from statelog_schemas.record.masking.keyed import undecided_from
from statelog_schemas.record.masking.marked import REMEMBERED_LENGTH_MIN
from statelog_schemas.record.masking.patterns import TAIL_LENGTH_MAX
from statelog_schemas.record.masking.stretches import Stretch, merged, replaced
from statelog_schemas.record.masking.text import TextMasker

# A string that has not grown for this long is complete. Its end is logged with the next record.
STILL_US = 10_000_000
UNFINISHED_TEXT = "[masked start]"


class Streams:
    def __init__(self, texts: TextMasker) -> None:
        self._texts = texts
        # Whether ends are held back. Only a writer that will see the live string again may do so.
        self.holds_back = False
        # The hashes of the strings whose ends the record in the making lets go of.
        self.due: set[int] = set()
        # When each string with a held end was seen, by its hash, oldest first.
        self._held: dict[int, int] = {}
        self._now_us, self._is_last = 0, False
        self._reach = max([TAIL_LENGTH_MAX, *(each.length_max for each in texts.patterns.detectors)])

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def begin_record(self, now_us: int, is_last: bool) -> None:
        """With `is_last`, every string is complete."""
        self._now_us, self._is_last, self.due = now_us, is_last, set()
        # Letting go takes a walk through the state, so it is done for all that are nearly due as well.
        if self._held and (is_last or now_us - next(iter(self._held.values())) >= STILL_US):
            self.due = {key for key, at in self._held.items() if is_last or now_us - at >= STILL_US // 2}

    def accept_record(self) -> None:
        for key in self.due:
            self._held.pop(key, None)
        self.due = set()

    def completed(self, text: str) -> str:
        return self._ended(text, self._texts.stretches(text))

    def changed(self, text: str, before: str, logged: str) -> str:
        """What to log for `text`, which takes the place of `before`. For that, the log has `logged`."""
        # A writer without the live state has only the masked string, which is true up to its first marker.
        if not text.startswith(before if self.holds_back else before.partition("[")[0]):
            return self._texts.masked(text)
        if not before:
            return self.completed(text)
        # What the log has unmasked was searched already, except for matches that reach into the new text.
        is_clean = text.startswith(logged) and not text.startswith(("{", "["))
        search = partial(self._texts.stretches, may_grow=True)
        found = [] if is_clean and not search(text[max(0, len(logged) - self._reach) :]) else search(text)
        if self._is_last or not self.holds_back:
            return self._ended(text, found)
        starts = (each.may_begin_at(text) for each in self._texts.patterns.detectors)
        cut = min([self._texts.memory.begun_at(text, 1), undecided_from(text), *starts])
        cut = min([cut, *(each.start for each in found if each.end > cut)])
        if cut == len(text):
            return replaced(text, found)
        self.due.discard(key := hash(text))
        self._held.pop(key, None)
        self._held[key] = self._now_us
        shown = replaced(text[:cut], [each for each in found if each.end <= cut])
        return logged if logged.startswith(shown) else shown

    def _ended(self, text: str, found: list[Stretch]) -> str:
        starts = (each.begun_at(text) for each in self._texts.patterns.detectors)
        start = min([self._texts.memory.begun_at(text, REMEMBERED_LENGTH_MIN), *starts])
        if start == len(text) or (found and found[-1].end > start):
            return replaced(text, found)
        return replaced(text, merged(text, [*found, Stretch(start, len(text), UNFINISHED_TEXT)]))
