"""Importing without a server, and the calls and runs that the records hold."""

import io
import json
from types import SimpleNamespace

from statelog_schemas.record.calls import calls_of
from statelog_schemas.record.marks import run_of
from statelog_schemas.record.masking import DEFAULT_SECRETS, Secrets
from statelog_schemas.state import values
from statelog_server.ingest.importing.conversation import CUT
from statelog_server.ingest.importing.importer import Builder, Options
from statelog_server.ingest.importing.stored import ImportedAgent


def lines(items):
    return "".join(json.dumps(item) + "\n" for item in items).encode()


class Imported:
    """The records of any number of imports. One that differs from a stored record fails the test."""

    def __init__(self, content=None, **options):
        self.tips, self.problems = {}, []
        if content is not None:
            self.add(content, **options)

    def add(self, content, **options):
        """Returns how many records were new. Content that is not bytes is saved as one JSON document."""
        before = sum(map(len, self.tips.values()))
        source = io.BytesIO(content if type(content) is bytes else json.dumps(content, indent=1).encode())
        builder = Builder(
            Options(Secrets(DEFAULT_SECRETS), **options), self._take, self.problems.append, self
        )
        self.outcome = builder.read(source, "file", "stem")
        return sum(map(len, self.tips.values())) - before

    def _take(self, tip):
        stored = self.tips.setdefault(tip.record.agent_id, [])
        if tip.record.version < len(stored):
            assert tip.record == stored[tip.record.version].record
        else:
            stored.append(tip)

    def look_up(self, agent_ids, versions):
        return {
            name: ImportedAgent(
                len(tips) - 1,
                {tip.record.version: tip.record.hash.hex() for tip in tips},
                {int(tip.record.ext[CUT]) for tip in tips if CUT in tip.record.ext},
            )
            for name, tips in self.tips.items()
            if name in agent_ids
        }

    def first_state(self, agent_id):
        return values.decode(self.tips[agent_id][0].head.state)

    def records(self, agent_id=None):
        return [tip.record for name, tips in self.tips.items() if agent_id in (None, name) for tip in tips]

    def state(self, agent_id):
        return values.decode(self.tips[agent_id][-1].head.state)

    def calls(self, kind=None, agent_id=None):
        """As the view `calls` has them: mentions with one key are one call, and the first value counts."""
        found = {}
        for record in self.records(agent_id):
            for place, call in enumerate(calls_of(record)):
                row = found.setdefault((record.agent_id, call.kind, call.key or (record.version, place)), {})
                texts = {name: getattr(call, name) for name in ("kind", "name", "id", "error")}
                texts |= {
                    name: json.loads(text) for name in ("input", "output") if (text := getattr(call, name))
                }
                for name, value in {**texts, **(call.usage.known() if call.usage else {})}.items():
                    row[name] = row[name] if row.get(name, "") != "" else value
                row["pending"] = row.get("pending", True) and call.stage == "begun"
        blank = dict.fromkeys(["input", "output", "input_tokens", "output_tokens", "cache_read_tokens"])
        blank |= dict.fromkeys(["cache_write_tokens", "cost_usd", "seconds"])
        return [SimpleNamespace(**blank | row) for row in found.values() if kind in (None, row["kind"])]

    def story(self, agent_id=None):
        """Each call as its kind, name, input, and output or else error."""
        return [
            (call.kind, call.name, call.input, f"! {call.error}" if call.error else call.output)
            for call in self.calls(None, agent_id)
        ]

    def tokens(self, agent_id=None):
        calls = self.calls(None, agent_id)
        return sum(call.input_tokens or 0 for call in calls), sum(call.output_tokens or 0 for call in calls)

    def runs(self, agent_id=None):
        marks = ((record.agent_id, run_of(record.ext)) for record in self.records(agent_id))
        return list({(name, run.id): run.status for name, run in marks if run and run.status}.values())
