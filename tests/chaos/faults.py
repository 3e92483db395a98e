"""The faults. Each is a generator that yields the seconds to wait before it goes on, so that they overlap."""

import heapq
import signal
import time
import uuid
from contextlib import closing, contextmanager

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from statelog import History, NotFound, Unavailable
from statelog_schemas.messages.parts import encode_part, is_part, split
from tests.chaos.stack import PARTITIONS, SESSION_SECONDS


class Faults:
    def __init__(self, stack, chance):
        self.stack, self.chance = stack, chance
        # The partition and offset of each piece of garbage that Kafka took.
        self.garbage = set()
        # The directives that the server has acknowledged, and the agents that have none yet.
        self.directives = []
        self._unordered = [name for agents in stack.guarded for name in agents.names[1:]]
        self._producer = Producer({**stack.kafka.producer_config(), "log_level": 0})

    def run(self, report):
        faults = [self.kill_broker, self.kill_clickhouse, self.kill_server, self.add_worker]
        faults += [self.kill_worker, self.freeze_worker, self.kill_sink, self.freeze_sink]
        faults += 2 * [self.kill_agents, self.send_duplicates, self.send_garbage]
        faults += [self.kill_guarded_agents, self.pause_agent, self.stop_agent, self.roll_agent_back]
        self.chance.shuffle(faults)
        due, begin, waiting = 2.0, time.monotonic(), []
        for order, fault in enumerate(faults):
            waiting.append((due, order, fault()))
            due += self.chance.uniform(0.4, 2.8)
        while waiting:
            due, order, steps = heapq.heappop(waiting)
            while (now := time.monotonic() - begin) < due:
                self.stack.supervise()
                time.sleep(0.05)
            report(f"{now:5.1f} s  {steps.__name__}")
            if (pause := next(steps, None)) is not None:
                heapq.heappush(waiting, (now + pause, order, steps))
        assert self._producer.flush(120) == 0

    def kill_broker(self):
        broker = self.chance.choice(self.stack.cluster.brokers)
        broker.kill()
        yield self.chance.uniform(1, 9)
        broker.start(wait=False)

    def kill_clickhouse(self):
        self.stack.clickhouse.kill()
        yield self.chance.uniform(0.5, 4)
        self.stack.clickhouse.start()

    def kill_agents(self):
        agents = self.chance.choice(self.stack.agents)
        agents.kill()
        agents.start()
        yield from ()

    def kill_guarded_agents(self):
        agents = self.chance.choice(self.stack.guarded)
        agents.kill()
        agents.start()
        yield from ()

    def pause_agent(self):
        yield from self._order("pause", self._next_agent())

    def stop_agent(self):
        yield from self._order("stop", self._next_agent())

    def roll_agent_back(self):
        name = self._next_agent()
        yield from self._order("pause", name)
        yield self.chance.uniform(1, 6)
        yield from self._order("release", name, rollback_to=0)

    def kill_server(self):
        yield from self._kill([self.stack.server])

    def kill_worker(self):
        yield from self._kill(self.stack.workers)

    def kill_sink(self):
        yield from self._kill(self.stack.sinks)

    def freeze_worker(self):
        yield from self._freeze(self.stack.workers)

    def freeze_sink(self):
        yield from self._freeze(self.stack.sinks)

    def add_worker(self):
        self.stack.add_worker()
        yield from ()

    def send_duplicates(self):
        """Send some of the oldest records again, out of order."""
        topic = self.stack.kafka.mutations.name
        with closing(Consumer({**self.stack.kafka.consumer_config(uuid.uuid4().hex), "log_level": 0})) as old:
            old.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in range(PARTITIONS)])
            found = [each for each in old.consume(400, 1) if not each.error() and not each.headers()]
        # A part by itself would be garbage.
        found = [each for each in found if not is_part(each.value())]
        for message in self.chance.sample(found, len(found) // 2):
            self._producer.produce(topic, message.value(), message.key())
        yield from ()

    def send_garbage(self):
        def taken(error, message):
            assert error is None, error
            self.garbage.add((message.partition(), message.offset()))

        orphan = encode_part(split(self.chance.randbytes(1_000_000), None, lifetime_ms=1000)[0])
        for value in (
            None,
            b"",
            b"{}",
            b"\xc3\x01" + self.chance.randbytes(60),
            self.chance.randbytes(5000),
            orphan,
        ):
            key = self.chance.choice([None, b"\xff", b"direct-0", b"http-1"])
            topic = self.stack.kafka.mutations.name
            self._producer.produce(topic, value, key, on_delivery=taken, headers={"garbage": "yes"})
        yield from ()

    def _next_agent(self):
        return self._unordered.pop(self.chance.randrange(len(self._unordered)))

    def _order(self, action, name, **options):
        """As an operator would: again and again, until the server has acknowledged it."""
        options["idempotency_key"] = "chaos"
        with History(self.stack.server.url, timeout_seconds=3) as history:
            for _ in range(240):
                try:
                    return self.directives.append(getattr(history, action)(name, reason="chaos", **options))
                except (Unavailable, NotFound):
                    yield 0.5
        raise AssertionError(f"The server never took the {action} of {name}.")

    def _kill(self, services):
        with self._held(services) as service:
            service.kill()
            yield self.chance.uniform(0.1, SESSION_SECONDS + 2)
            service.start(wait=False)

    def _freeze(self, services):
        with self._held(services) as service:
            service.process.send_signal(signal.SIGSTOP)
            yield SESSION_SECONDS + self.chance.uniform(2, 6)
            service.process.send_signal(signal.SIGCONT)

    @contextmanager
    def _held(self, services):
        service = self.chance.choice([each for each in services if each not in self.stack.held])
        self.stack.held.add(service)
        yield service
        self.stack.held.remove(service)
