"""Replicas that write, talk and merge over a bad network, each by a wrong clock.

Beside them it keeps a plain graph of what led to what, which knows nothing of vector clocks.
"""

import json
import random
import time
from itertools import combinations, permutations
from unittest import mock

import statelog
from tests.support.journals import records

STRATEGIES = {"/stock": "counter", "/labels": "set", "/bid": lambda _, one, other: max(one, other)}
INITIAL = {"copy": {"stock": {"bolts": 100}, "labels": {"new"}, "bid": 0, "notes": {}}, "own": 0}
SECOND_NS = 10**9


class Simulation:
    def __init__(self, log, seed, steps):
        self.log, self.chance, self.resource = log, random.Random(seed), f"inventory-{seed}"
        self.names = [f"s{seed}-{number}" for number in range(4)]
        self.skews = {name: self.chance.randint(-30, 30) * SECOND_NS for name in self.names}
        self.now_ns, self.acting = time.time_ns() - 600 * SECOND_NS, self.names[0]
        self.receipts, self.sends, self.writes, self.network = {}, [], {}, []
        self.agents, self.replicas, self.picked = {}, {}, 0
        with mock.patch("time.time_ns", lambda: self.now_ns + self.skews[self.acting]):
            for name in self.names:
                self.acting = name
                self.open(initial=INITIAL, type=self.resource)
            for _ in range(steps):
                self.step()
            for one, other in 2 * list(permutations(self.names[:3], 2)):
                self.deliver(self.send(one, other, True))
        self.times = {
            (name, each.version): each.time_us for name in self.names for each in records(log, name)
        }
        self.pasts = {}

    def open(self, **options):
        """The last agent holds no copy, and only passes messages on."""
        agent = self.agents[self.acting] = self.log.agent(self.acting, **options)
        if self.acting != self.names[-1]:
            self.replicas[self.acting] = agent.share(self.resource, "/copy", merge=STRATEGIES)

    def step(self):
        chance = self.chance
        self.now_ns += SECOND_NS
        self.acting, other = chance.sample(self.names, 2)
        cut_off = self.now_ns // (25 * SECOND_NS) % 2 and self.names[0] in (self.acting, other)
        action = chance.choice(3 * ["write"] + 2 * ["send", "deliver", "deliver"] + ["restart"])
        if action == "write":
            self.write()
        elif action == "send":
            sharing = {self.acting, other} <= self.replicas.keys() and chance.random() < 0.6
            self.network += [self.send(self.acting, other, sharing)] * chance.choice([0, 1, 1, 1, 2])
        elif action == "deliver" and self.network and not cut_off:
            self.deliver(self.network.pop(chance.randrange(len(self.network))))
        elif action == "restart":
            self.agents[self.acting].close()
            self.open()

    def write(self):
        agent, chance = self.agents[self.acting], self.chance
        path = chance.choice(
            [("stock", "bolts"), ("labels",), ("bid",), ("notes", "a"), ("notes", "b"), None]
        )
        with agent.mutate() as state:
            copy = state["copy"]
            if path is None or self.acting not in self.replicas:
                state["own"] += 1
                return
            if path[0] == "stock":
                copy["stock"]["bolts"] -= 1
                self.picked += 1
            elif path[0] == "labels":
                copy["labels"] ^= {chance.choice("xyz")}
            elif path[0] == "bid":
                copy["bid"] += chance.randint(1, 9)
            else:
                copy["notes"][path[1]] = chance.random()
        self.writes[agent.id, agent.version] = path

    def send(self, sender, receiver, sharing):
        acting, self.acting = self.acting, sender
        body = (
            self.replicas[sender].deltas(self.replicas[receiver].seen)
            if sharing
            else self.agents[sender].send()
        )
        self.sends.append((sender, self.agents[sender].version))
        self.acting = acting
        return self.sends[-1], receiver, json.dumps(body)

    def deliver(self, message):
        sent, self.acting, text = message
        body = json.loads(text)
        take = self.replicas[self.acting].merge if type(body) is dict else self.agents[self.acting].receive
        self.receipts[self.acting, take(body)] = sent

    def past(self, event):
        """The event and all that led to it."""
        if event not in self.pasts:
            name, version = event
            earlier = [(name, version - 1)] * (version > 0) + [self.receipts.get(event)] * (
                event in self.receipts
            )
            self.pasts[event] = frozenset([event]).union(*map(self.past, earlier))
        return self.pasts[event]

    def conflicts(self):
        return {
            frozenset((one, other))
            for one, other in combinations(self.writes, 2)
            if self.writes[one] == self.writes[other]
            and one not in self.past(other)
            and other not in self.past(one)
        }

    def first_conflicts(self):
        """Those in which each write is the first of its agent to conflict with the other."""
        every = self.conflicts()

        def is_first(one, other):
            return not any(frozenset(((one[0], version), other)) in every for version in range(one[1]))

        return {pair for pair in every if is_first(*pair) and is_first(*reversed(list(pair)))}

    def cut(self, allowed):
        """The most of the allowed events that hold all that led to them, and the messages then in flight."""
        kept = {event for event in allowed if self.past(event) <= allowed}
        versions = {name: max(v for each, v in kept if each == name) for name in {name for name, _ in kept}}
        in_flight = set()
        for sent in (each for each in self.sends if each in kept):
            firsts = {}
            for (name, version), source in sorted(self.receipts.items(), reverse=True):
                if source == sent:
                    firsts[name] = version
            in_flight |= {(sent, first) for first in firsts.items() if first not in kept}
            in_flight |= set() if firsts else {(sent, None)}
        return versions, in_flight


def simulate(folder, seed, steps=150):
    with statelog.Log(journal=folder, crash_records=False) as log:
        return Simulation(log, seed, steps)
