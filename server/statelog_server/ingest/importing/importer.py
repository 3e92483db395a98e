"""Files to records.

A record depends on nothing but the file, the options and what earlier imports stored. So a second import
makes the same ones, and one of a file that has grown goes on where the first stopped.

A file is read more than once. A survey comes first, which stores nothing: it tells the format, refuses a file
that would be misread, and finds the agents, so that the server can be asked about them.
"""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from tempfile import TemporaryFile
from typing import IO, Any

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.masking import SecretMemory, Secrets, WideSecrets
from statelog_schemas.record.model import Ref
from statelog_schemas.state.pointer import MISSING
from statelog_server.ingest.changes import JsonChange, Tip, extended
from statelog_server.ingest.importing import files
from statelog_server.ingest.importing.conversation import CUT, LATEST
from statelog_server.ingest.importing.files import Item
from statelog_server.ingest.importing.first_release import formats as first_release
from statelog_server.ingest.importing.formats import HEAD_VALUES, READERS, Format, detect, parts, refusal
from statelog_server.ingest.importing.readers.base import FormatReader
from statelog_server.ingest.importing.readers.plain import has_call_details
from statelog_server.ingest.importing.stored import ImportedAgent, ImportedAgents

WRITER = "import"
PROBLEMS_PER_FILE_MAX = 100

_PLAIN = (Format.changes, Format.states)


@dataclass(frozen=True)
class Options:
    secrets: Secrets
    format: Format | None = None
    prefix: str = ""
    agent_type: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)


@dataclass
class FileOutcome:
    """How a file was read. `format` is None if it was refused. `notes` are no problems, but good to know."""

    format: Format | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class _Survey:
    format: Format | None = None
    refusal: str = ""
    # The agents whose records may depend on earlier imports.
    agent_ids: Collection[str] = ()
    # Those that a file of states or changes names.
    plain_agent_ids: set[str] = field(default_factory=set)


class Builder:
    """No I/O but reading the source and asking `stored`. Records go to `emit`, and problems to `report`."""

    def __init__(
        self,
        options: Options,
        emit: Callable[[Tip], None],
        report: Callable[[str], None],
        stored: ImportedAgents | None = None,
    ) -> None:
        self.options, self.emit, self.report, self.stored = options, emit, report, stored

    def read(
        self, source: IO[bytes], file: str, stem: str, on_read: Callable[[int], None] = lambda _: None
    ) -> FileOutcome:
        with ExitStack() as stack:
            if not source.seekable() or source.tell():
                shutil.copyfileobj(source, copy := stack.enter_context(TemporaryFile()))
                source = copy
            return _FileImport(self, source, file, stem).run(on_read)


class _Chains:
    """The agents of one file. Files that name one agent do not continue each other, whatever their order."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._tips: dict[str, Tip] = {}
        self._memories: dict[str, SecretMemory] = {}

    def next_version(self, agent_id: str) -> int:
        return self._tips.get(agent_id, Tip()).head.version + 1

    def extend(self, change: JsonChange) -> Tip | None:
        """The agent after the change, or None if there is nothing to log."""
        options, fields = self._options, dict(change.fields)
        tip, time_us = self._tips.get(change.agent_id, Tip()), fields.get("time_us")
        unknown = time_us is None or fields.get("time_unknown", False)
        fields |= {"imported": True, "time_unknown": unknown, "time_us": time_us or 0}
        if time_us is not None and not unknown and time_us < tip.head.time_us:
            fields["ext"] = {**fields.get("ext", {}), "source_time_us": str(time_us)}
        fields["parents"] = [
            Ref(options.prefix + name, max(0, self.next_version(name) - 1) if version == LATEST else version)
            for name, version in fields.get("parents", ())
        ]
        if family := fields.get("family"):
            fields["family"] = family._replace(root=options.prefix + family.root)
        if change.agent_id not in self._memories:
            self._memories[change.agent_id] = (family and self._memories.get(family.root)) or SecretMemory()
        # An import's secrets are the same throughout, and to search all messages for each step would take
        # quadratic time. Release 0.1 did, so records that it could have built, which are in no run, still do.
        if "run" in fields and change.state is MISSING:
            fields["secret_search"] = "ops"
        named = replace(
            change,
            agent_id=options.prefix + change.agent_id,
            agent_type=options.agent_type or change.agent_type,
            tags={**change.tags, **options.tags},
            fields=fields,
        )
        if (after := extended(tip, named, options.secrets, WRITER, self._memories[change.agent_id])) is tip:
            return None
        self._tips[change.agent_id] = after._replace(message=b"")
        return after


class _FileImport:
    def __init__(self, builder: Builder, source: IO[bytes], file: str, stem: str) -> None:
        self._builder, self._options = builder, builder.options
        # Release 0.1 masked nothing but the marks.
        self._first_options = replace(self._options, secrets=Secrets(self._options.secrets.marks))
        self._source, self._file, self._stem = source, file, stem
        self._stored: dict[str, ImportedAgent] = {}
        self._problems = 0
        self._reported: set[str] = set()

    def run(self, on_read: Callable[[int], None]) -> FileOutcome:
        outcome = FileOutcome()
        try:
            survey = self._survey()
            first_format, marks = self._first_release_marks(survey)
            self._look_up({*survey.agent_ids, *marks}, {version for version, _ in marks.values()})
            older = {
                name
                for name, (version, digest) in marks.items()
                if name in self._stored and self._stored[name].hashes.get(version) == digest
            }
            only_older = bool(older) and older == marks.keys() and first_format is not Format.changes
            if older:
                # Release 0.1 took whatever it did not know for states, and no more of that may be stored.
                misread = first_format in _PLAIN and (
                    bool(survey.refusal) or survey.format is not first_format
                )
                outcome.format = first_format
                outcome.notes.append(
                    f"It is stored as release 0.1 reads {first_format}, so it is read that way again. "
                    "To have it read and masked as today, import it under a --prefix."
                )
                self._read_as_first_release(older, misread, on_read if only_older else lambda _: None)
            if only_older:
                return outcome
            if survey.refusal:
                raise InvalidInput(survey.refusal)
            outcome.format = survey.format
            reader = self._read(survey.format or Format.states, older, on_read)
            outcome.notes += reader.notes
            if count := reader.unreadable_times:
                outcome.notes.append(f"{count:,} of its times could not be read, and count as unknown.")
        except InvalidInput as error:
            self._builder.report(f"{self._file}: {error}")
        return outcome

    def _items(
        self, split: Callable[[Item], Iterator[Item]], on_read: Callable[[int], None] = lambda _: None
    ) -> Iterator[Item]:
        """The file's values. Where the rest cannot be read, the last item says why."""
        self._source.seek(0)
        try:
            for whole in files.items(self._source, on_read):
                yield from split(whole)
        except InvalidInput as error:
            yield Item(None, problem=str(error))

    def _readable(self, split: Callable[[Item], Iterator[Item]]) -> Iterator[Item]:
        """The values as far as they can be read. The pass that stores them reports the rest."""
        bad = 0
        for item in self._items(split):
            if not item.problem:
                yield item
            elif (bad := bad + 1) == PROBLEMS_PER_FILE_MAX:
                return

    def _survey(self) -> _Survey:
        chosen, items = self._options.format, self._readable(parts)
        head = list(islice(items, HEAD_VALUES))
        try:
            survey = _Survey(chosen or (detect(head) if head else None))
        except InvalidInput as error:
            return _Survey(refusal=str(error))
        if survey.format is None or chosen is Format.states or survey.format is Format.otlp:
            return survey
        reader = READERS[survey.format](self._stem)
        for item in chain(head, items):
            with suppress(InvalidInput):
                reader.read(item.value)
            if survey.format in _PLAIN:
                survey.plain_agent_ids.update(each.agent_id for each in reader.changes)
            reader.changes.clear()
            if reader.unknown and not chosen:
                survey.refusal = refusal(reader.unknown)
                break
        survey.agent_ids = reader.conversations.keys()
        return survey

    def _first_release_marks(self, survey: _Survey) -> tuple[Format | None, dict[str, tuple[int, str]]]:
        """For each agent that release 0.1 makes of this file, the first record that differs today."""
        chosen = self._options.format
        is_plain = survey.format in _PLAIN and not survey.refusal
        if not self._builder.stored or (chosen and chosen not in first_release.FORMATS):
            return None, {}
        if is_plain:
            # Only building both ways shows where masking differs. A first import is spared that.
            self._look_up(survey.plain_agent_ids or [self._stem], ())
            if not self._stored:
                return None, {}
        reading, chains = first_release.FirstReading(self._stem, chosen), _Chains(self._first_options)
        today = _Chains(self._options)
        marks: dict[str, tuple[int, str]] = {}
        for item in self._readable(first_release.parts):
            with suppress(InvalidInput):
                for change in reading.changes(item):
                    if change.agent_id in marks or not (tip := chains.extend(change)):
                        continue
                    has_details = survey.format is Format.changes and has_call_details(item.value)
                    same = today.extend(change) if is_plain and not has_details else None
                    if same is None or same.head.hash != tip.head.hash:
                        marks[change.agent_id] = (tip.head.version, tip.head.hash.hex())
            if marks and reading.format is Format.states:
                break
        return reading.format, marks

    def _look_up(self, agent_ids: Collection[str], versions: Collection[int]) -> None:
        if agent_ids and (stored := self._builder.stored):
            prefix = self._options.prefix
            found = stored.look_up([prefix + name for name in agent_ids], versions)
            self._stored = {name.removeprefix(prefix): agent for name, agent in found.items()}

    def _read_as_first_release(
        self, agent_ids: set[str], misread: bool, on_read: Callable[[int], None]
    ) -> None:
        reading = first_release.FirstReading(self._stem, self._options.format)
        chains, secrets = _Chains(self._first_options), self._options.secrets
        for item in self._items(first_release.parts, on_read):
            tips = []
            try:
                for change in reading.changes(item):
                    if change.agent_id in agent_ids and (tip := chains.extend(change)):
                        tips.append((tip, self._stored[change.agent_id]))
            except InvalidInput as error:
                self._problem(item.place(self._file), error)
            for tip, stored in tips:
                if misread and tip.head.version > stored.latest_version:
                    raise InvalidInput(
                        f"It is stored as {reading.format}, which it does not seem to be, so its new "
                        f"part was not stored. Import it under a --prefix, or pass --format {reading.format}."
                    )
                is_new = tip.head.version > stored.latest_version
                if is_new and isinstance(secrets, WideSecrets) and secrets.patterns:
                    raise InvalidInput(
                        "It is stored as release 0.1 read it, which knew no patterns, so its new part was "
                        "not stored. Import it under a --prefix."
                    )
                self._builder.emit(tip)

    def _read(self, chosen: Format, left_out: set[str], on_read: Callable[[int], None]) -> FormatReader:
        reader, chains = READERS[chosen](self._stem, self._cuts, self._first_state), _Chains(self._options)
        count = 0

        def store(place: str) -> None:
            nonlocal count
            changes, count = reader.changes.copy(), count + len(reader.changes)
            reader.changes.clear()
            for change in changes:
                if change.agent_id in left_out or self._is_overtaken(change, chains):
                    continue
                try:
                    tip = chains.extend(change)
                except InvalidInput as error:
                    self._problem(place, error)
                else:
                    if tip:
                        self._builder.emit(tip)

        for item in self._items(parts, on_read):
            try:
                if item.problem:
                    raise InvalidInput(item.problem)
                reader.read(item.value)
            except InvalidInput as error:
                self._problem(item.place(self._file), error)
            store(item.place(self._file))
        reader.finish()
        store(self._file)
        is_excused = reader.notes or (reader.may_be_empty and not self._options.format)
        if not (count or self._problems or is_excused):
            raise InvalidInput(reader.if_empty)
        return reader

    def _cuts(self, agent_id: str) -> Collection[int]:
        return self._stored[agent_id].cuts if agent_id in self._stored else ()

    def _first_state(self, agent_id: str) -> Any:
        stored = self._builder.stored
        return (
            stored.first_state(self._options.prefix + agent_id)
            if stored and agent_id in self._stored
            else MISSING
        )

    def _is_overtaken(self, change: JsonChange, chains: _Chains) -> bool:
        """Whether this is the cut of an earlier copy of a file, of which more has been stored."""
        cut, stored = change.fields.get("ext", {}).get(CUT), self._stored.get(change.agent_id)
        if not (cut and stored) or int(cut) in stored.cuts:
            return False
        return 0 < chains.next_version(change.agent_id) <= stored.latest_version

    def _problem(self, place: str, error: InvalidInput) -> None:
        # A file whose agents are partly those of release 0.1 is read both ways.
        if (problem := f"{place}: {error}") not in self._reported:
            self._reported.add(problem)
            self._builder.report(problem)
        self._problems += 1
        if self._problems == PROBLEMS_PER_FILE_MAX:
            raise InvalidInput(f"After {self._problems} problems, the rest was not read.")
