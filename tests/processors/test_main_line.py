"""The fold against main_line(), which decides for the store, on random deliveries."""

import random
from dataclasses import replace

import pytest

from statelog_processors.core.agent_format import decode_agent
from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_processors.rules.loader import parse_rules
from statelog_schemas.record import chain
from statelog_schemas.record.main_line import Link, main_line
from tests.support.chains import START_US, Chain

RULES = parse_rules(b"rules: [{alert: Fast, rate: {above: 5, per: 1h}}, {alert: Rises, monotonic: /n}]")


class History:
    """Writers of one agent. `sent` is in the order of delivery, and `late` is yet to be delivered."""

    def __init__(self, seed):
        self.chance, self.count = random.Random(seed), 0
        self.writers = [Chain("a", {"n": 0}, writer="w0")]
        self.sent, self.late = [*self.writers[0].records], []
        self.states = {self.sent[0].hash: {"n": 0}}
        events = [self.write, self.lose, self.refill, self.repeat, self.rival, self.resolve, self.stray]
        for event in self.chance.choices(events, [10, 2, 2, 2, 2, 1, 1], k=self.chance.randint(3, 20)):
            event()

    def next_record(self, writer, **fields):
        self.count += 1
        state = {"n": self.chance.randint(0, 99), "count": self.count}
        writer.add(state, **{"anchor_reason": "checkpoint" * (self.chance.random() < 0.25), **fields})
        self.states[writer.records[-1].hash] = state
        return writer.records[-1]

    def resumed(self, whole=False):
        """A new writer, which goes on from a stored record. If `whole`, all before it are stored too."""
        source = self.chance.choice(self.writers)
        stored = [each.version for each in source.records if each in self.sent]
        stored = [version for at, version in enumerate(stored) if at == version or not whole]
        return source.branch(self.chance.choice(stored[-4:]), f"w{self.count}+{len(self.writers)}")

    def write(self):
        writer = self.chance.choice(self.writers)
        self.sent += [self.next_record(writer) for _ in range(self.chance.randint(1, 2))]

    def lose(self):
        writer = self.chance.choice(self.writers)
        self.late.append([self.next_record(writer) for _ in range(self.chance.randint(1, 2))])

    def refill(self):
        if self.late:
            self.sent += self.late.pop(self.chance.randrange(len(self.late)))

    def repeat(self):
        start = self.chance.randrange(len(self.sent))
        self.sent += self.sent[start : start + 4]

    def rival(self):
        self.writers.append(self.resumed())
        self.sent.append(self.next_record(self.writers[-1]))

    def resolve(self):
        """The store takes back a resolve whose missing ancestors lose later on, which the fold cannot."""
        self.writers.append(self.resumed(whole=True))
        self.sent.append(self.next_record(self.writers[-1], kind="resolve", anchor_reason="resolve"))

    def stray(self):
        stranger = Chain("a", {}, writer=self.chance.choice(["w0", f"stranger{self.count}"]))
        version = self.chance.choice([10**12, 100]) + 10 * self.count
        stranger.head = replace(stranger.head, version=version, hash=self.chance.randbytes(32))
        self.sent += [self.next_record(stranger) for _ in range(self.chance.randint(1, 3))]


def expected_head(records):
    """The last record of the store's main line whose state an anchor and the records after it give."""
    by_hash = {record.hash.hex(): record for record in records}
    line = main_line(
        Link(each.version, each.hash.hex(), each.prev_hash.hex(), each.kind == "resolve", writer=each.writer)
        for each in records
    )
    head = chain.Head()
    for record in (by_hash[link.hash] for link in line.on):
        if record.anchor is not None:
            head = chain.start(record)
        elif record.prev_hash == head.hash:
            head = chain.advance(head, record)
    return head, line.tip.version


def fold_through(records, reload_chance):
    """The agent after each record, and all alerts. It is saved and loaded in between, by chance."""
    stages, chance, heads = Stages(RULES, NoTable()), random.Random(0), []
    for position, record in enumerate(records):
        stages.agents.process(record, position, START_US)
        agent = stages.agents.live["a"]
        heads.append((agent.fold.head.hash, agent.fold.head.state, agent.fold.top))
        if chance.random() < reload_chance:
            stages.agents.live["a"] = decode_agent(stages.agents.encode(agent).value)
    return heads, stages.take_alerts()


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in range(0, 300, 100)], ids=str)
def test_the_head_is_that_of_the_stores_main_line_after_every_record(seeds):
    for seed in seeds:
        history = History(seed)
        heads, alerts = fold_through(history.sent, reload_chance=0)
        for count, found in enumerate(heads, 1):
            head, top = expected_head(history.sent[:count])
            assert found == (head.hash, history.states[head.hash], top), f"seed {seed}, record {count}"
        assert fold_through(history.sent, reload_chance=0.5) == (heads, alerts), f"seed {seed}, with restarts"
        assert "RuleFailed" not in {alert.rule for alert in alerts}
