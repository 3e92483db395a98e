"""A worker's checkpoint and the changelog's fencing, on topics in memory that can fail at any step."""

import asyncio
import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import pytest

from statelog_infra.assembler import Assembler
from statelog_processors.core.guard import RuleGuard
from statelog_processors.core.stage import GROUPS, SNAPSHOTS
from statelog_processors.kafka.changelog import Changelogs
from statelog_processors.kafka.checkpoint import Checkpointer
from statelog_processors.kafka.cluster import NotOwner
from statelog_processors.kafka.output import Output
from statelog_processors.kafka.partition import Partition
from statelog_processors.rules.loader import parse_rules
from statelog_processors.table import TableFile
from statelog_schemas.limits import TOPIC_LIMIT_BYTES_MIN
from statelog_schemas.messages.alerts import decode_alert
from statelog_schemas.messages.dead_letters import decode_dead_letter
from statelog_schemas.messages.parts import encode_part, is_part, own_key, split
from statelog_schemas.messages.snapshots import decode_snapshot
from statelog_schemas.messages.summaries import encode_summary, erasure_order
from statelog_schemas.record import Record, encode_record
from statelog_schemas.topics import KafkaSettings
from tests.support.audited import counting
from tests.support.chains import START_US, Chain

KAFKA = KafkaSettings("nowhere")
RULES = b"rules: [{alert: Fast, rate: {above: 3, per: 1h}}, {alert: Spike, spike: {}}]"
A, B = counting("a", 6), counting("b", 6)


class Crashed(Exception):
    pass


class Topics:
    """One partition of each topic, and the group's offsets."""

    def __init__(self):
        self.messages, self.offsets, self.owner, self.steps = defaultdict(list), {}, None, []
        self.ends = Counter()

    def append(self, topic, key, value, headers=None):
        fields = {"key": key, "value": value, "headers": headers or [], "timestamp": START_US // 1000}
        message = SimpleNamespace(topic=topic, offset=self.ends[topic], **fields)
        self.ends[topic] += 1
        self.messages[topic].append(message)
        return message

    def write(self, *messages):
        for message in messages:
            self.append(KAFKA.mutations.name, None, message)

    def order_erasure(self, agent_id):
        self.append(KAFKA.summaries.name, None, encode_summary(erasure_order(agent_id)))

    def versions(self):
        """What compaction would leave of the snapshots."""
        latest = {each.key.decode(): each.value for each in self.whole(KAFKA.snapshots)}
        return {key: decode_snapshot(value).version for key, value in latest.items() if value}

    def whole(self, topic):
        assembler = Assembler(expires=False)
        for each in self.messages[topic.name]:
            if each.value and is_part(each.value):
                if value := assembler.add(each.offset, 0, each.key, each.value):
                    yield SimpleNamespace(key=each.key, value=value)
            elif not each.key or each.key == own_key(each.key):
                yield each

    def compact(self):
        """Leave the last message of each key among the snapshots, at its offset, and no deletion."""
        latest = {each.key: each for each in self.messages[KAFKA.snapshots.name]}
        kept = (each for each in latest.values() if each.value or not each.key)
        self.messages[KAFKA.snapshots.name] = sorted(kept, key=lambda each: each.offset)

    def alerts(self):
        alerts = (decode_alert(each.value) for each in self.messages[KAFKA.alerts.name])
        return {(each.id, each.agent_id, each.version, each.status) for each in alerts}


class Owner:
    """A worker without Faust, and its Cluster. A message reaches its topic only once it is awaited."""

    limits = dict.fromkeys((topic.name for topic in KAFKA.topics), TOPIC_LIMIT_BYTES_MIN)

    def __init__(self, topics, folder):
        self.topics, topics.owner, self.before_step = topics, self, lambda name: None
        self.file = TableFile(folder / f"{len(list(folder.glob('*.sqlite')))}.sqlite")
        self.changelogs = Changelogs(self.file)
        self.checkpoints = Checkpointer(KAFKA, self, Output(self, KAFKA), self.file, self.changelogs)
        for space, topic in enumerate(self.checkpoints.changelog_topics):
            if topics.messages[topic]:
                self.changelogs.restore(0, space, topics.messages[topic])
        offsets, end = asyncio.run(self.checkpoints.starting_points([0]))[0]
        self.changelogs.finish_restoring(0)
        self.partition = Partition(0, offsets, parse_rules(RULES), self.file.partition(0), RuleGuard())
        self.partition.changelog_end = end

    def step(self, name):
        self.before_step(name)
        self.topics.steps.append(name.removeprefix("statelog."))

    async def send(self, topic, key, value, partition=None, headers=None):
        assert len(key or b"") + len(value or b"") < self.limits[topic]
        owner = self

        class Delivery:
            def __await__(self):
                owner.step(topic)
                yield from ()
                return owner.topics.append(topic, key, value, headers)

        return Delivery()

    async def commit(self, offsets):
        if self.topics.owner is not self:
            raise NotOwner
        self.step("offsets")
        self.topics.offsets |= offsets

    async def committed(self, places):
        return {place: self.topics.offsets.get(place) for place in places}

    async def bounds(self, places):
        return {place: (0, self.topics.ends[place[0]]) for place in places}

    def read(self):
        for space, topic in enumerate(self.checkpoints.sources):
            while self.topics.messages[topic] and not self.partition.feed(space, self.topics.messages[topic]):
                pass
        for space, topic in enumerate(self.checkpoints.changelog_topics):
            read = self.changelogs.read.get((0, space), 0)
            if unread := [each for each in self.topics.messages[topic] if each.offset >= read]:
                self.changelogs.watch(0, space, unread)

    def checkpoint(self, everything=True):
        asyncio.run(self.checkpoints.take([self.partition], START_US, everything))

    def work(self):
        """The second round takes in the summaries of the first."""
        for _ in range(2):
            self.read()
            self.checkpoint()
        return self


@pytest.fixture
def topics():
    return Topics()


def test_alerts_and_summaries_come_before_the_changelog_and_the_offsets_last(topics, tmp_path):
    topics.write(*A.messages)
    owner = Owner(topics, tmp_path)
    owner.read()
    topics.steps.clear()
    owner.checkpoint()
    assert topics.steps == ["offsets", "alerts", "summaries", "snapshots", "offsets"]
    assert topics.offsets[KAFKA.mutations.name, 0].offset == len(A.messages)


def test_a_crash_between_any_two_steps_changes_no_outcome(tmp_path):
    def outcome(crash_at):
        topics, steps, folder = Topics(), count(), tmp_path / str(crash_at)
        folder.mkdir()

        def crash(_):
            if next(steps) == crash_at:
                raise Crashed

        topics.write(*A.messages[:3], *B.messages[:3], *counting("gone", 1).messages)
        owner = Owner(topics, folder).work()
        topics.write(*A.messages[3:], *B.messages[3:], b"not a record")
        topics.order_erasure("gone")
        owner.before_step = crash
        with suppress(Crashed):
            owner.work()
        topics.write(*counting("gone", 1).messages)
        groups = Owner(topics, folder).work().partition.groups
        [key] = groups.table.keys(GROUPS, "rule/")
        counted = groups.decode(groups.table.get(GROUPS, key)).memory["open"]
        letters = {decode_dead_letter(each.value).offset for each in topics.messages[KAFKA.dead_letters.name]}
        return (topics.versions(), topics.alerts(), counted, letters), next(steps)

    expected, steps = outcome(-1)
    assert (expected[0], len(expected[1]), len(expected[3]), steps > 10) == ({"a": 6, "b": 6}, 2, 1, True)
    for crash_at in range(steps):
        assert outcome(crash_at)[0] == expected, crash_at


def test_a_former_owner_is_refused_before_it_writes(topics, tmp_path):
    topics.write(*A.messages[:3])
    former = Owner(topics, tmp_path)
    former.read()
    Owner(topics, tmp_path)
    with pytest.raises(NotOwner):
        former.checkpoint()
    assert topics.versions() == {}


@pytest.mark.parametrize("mended_by", ["the owner", "the next owner"])
def test_rows_of_an_owner_that_froze_in_a_checkpoint_never_have_the_last_word(topics, tmp_path, mended_by):
    def freeze(step):
        if step == KAFKA.snapshots.name and not successors:
            topics.write(*A.messages[3:])
            topics.order_erasure("b")
            successors.append(Owner(topics, tmp_path).work())

    topics.write(*A.messages[:3], *B.messages[:3])
    former, successors = Owner(topics, tmp_path), []
    former.read()
    # The successor runs a loop of its own, so it needs a thread of its own.
    former.before_step = lambda step: ThreadPoolExecutor(1).submit(freeze, step).result()
    with pytest.raises(NotOwner):
        former.checkpoint()
    assert topics.versions() == {"a": 2, "b": 2}
    owner = successors[0] if mended_by == "the owner" else Owner(topics, tmp_path)
    owner.work()
    assert topics.versions() == {"a": 6}
    assert owner.file.partition(0).keys(SNAPSHOTS) == ["a"]


def test_an_erasure_that_is_read_during_a_checkpoint_is_not_committed_unsaved(topics, tmp_path):
    def order(step):
        if step == KAFKA.snapshots.name:
            owner.before_step = lambda _: None
            topics.order_erasure("b")
            owner.partition.feed(GROUPS, topics.messages[KAFKA.summaries.name])

    topics.write(*B.messages)
    owner = Owner(topics, tmp_path).work()
    topics.write(*A.messages)
    owner.read()
    owner.before_step = order
    owner.checkpoint()
    Owner(topics, tmp_path).work()
    assert topics.versions() == {"a": 6}


def test_an_erase_record_among_the_mutations_is_a_dead_letter_and_erases_nothing(topics, tmp_path):
    topics.write(
        *A.messages[:3], encode_record(Record(agent_id="a", kind="erase", time_us=1)), *A.messages[3:]
    )
    Owner(topics, tmp_path).work()
    [letter] = topics.messages[KAFKA.dead_letters.name]
    assert (topics.versions(), decode_dead_letter(letter.value).offset) == ({"a": 6}, 3)


def large_chain():
    """Its versions take three, three and two parts, and so do its snapshots at versions 0 and 1."""
    first, second = (
        random.Random(seed).randbytes(size).hex() for seed, size in ((1, 1_100_000), (2, 200_000))
    )
    return Chain("large", {"a": first}).add({"a": first, "b": second}).add({"b": second})


def parts_of(message):
    return [encode_part(part) for part in split(message, None)]


def test_a_crash_at_any_step_of_a_large_row_and_then_compaction_lose_nothing_and_leave_no_part(tmp_path):
    large = large_chain()

    def steps_taken(crash_at):
        topics, steps, folder = Topics(), count(), tmp_path / str(crash_at)
        folder.mkdir()

        def crash(_):
            if next(steps) == crash_at:
                raise Crashed

        topics.write(*parts_of(large.messages[0]))
        owner = Owner(topics, folder).work()
        topics.write(*parts_of(large.messages[1]))
        owner.before_step = crash
        with suppress(Crashed):
            owner.work()
        topics.compact()
        owner = Owner(topics, folder).work()
        topics.compact()
        assert (topics.versions(), len(topics.messages[KAFKA.snapshots.name])) == ({"large": 1}, 3), crash_at
        assert owner.partition.agents.find("large").fold.head.state == large.states[1]
        topics.order_erasure("large")
        Owner(topics, folder).work()
        topics.compact()
        assert topics.messages[KAFKA.snapshots.name] == topics.messages[KAFKA.dead_letters.name] == []
        return next(steps)

    steps = steps_taken(-1)
    assert steps > 7
    for crash_at in range(steps):
        steps_taken(crash_at)


@pytest.mark.parametrize("everything", [True, False])
def test_a_new_owner_after_any_part_finishes_the_record(tmp_path, everything):
    large = large_chain()
    first, second = map(parts_of, large.messages[:2])
    abandoned = parts_of(large.messages[0])[:2]
    messages = [*abandoned, first[0], *A.messages[:3], *first[1:], second[0], *A.messages[3:], *second[1:]]
    for cut in range(1, len(messages) + 1):
        topics, folder = Topics(), tmp_path / str(cut)
        folder.mkdir()
        topics.write(*messages[:cut])
        owner = Owner(topics, folder)
        owner.read()
        owner.checkpoint(everything)
        assert not everything or topics.offsets[KAFKA.mutations.name, 0].offset == cut
        topics.write(*messages[cut:])
        Owner(topics, folder).work()
        assert topics.versions() == {"a": 6, "large": 1}, cut
        assert topics.messages[KAFKA.dead_letters.name] == []


def test_a_large_row_of_a_frozen_owner_is_replaced_with_all_its_parts(topics, tmp_path):
    def freeze(step):
        if step == KAFKA.snapshots.name and not successors:
            topics.write(*parts_of(large.messages[1]))
            successors.append(Owner(topics, tmp_path).work())

    large = large_chain()
    topics.write(*parts_of(large.messages[0]))
    former, successors = Owner(topics, tmp_path), []
    former.read()
    former.before_step = lambda step: ThreadPoolExecutor(1).submit(freeze, step).result()
    with pytest.raises(NotOwner):
        former.checkpoint()
    assert topics.versions() == {"large": 0}
    successors[0].work()
    topics.compact()
    assert (topics.versions(), len(topics.messages[KAFKA.snapshots.name])) == ({"large": 1}, 3)
