"""The fold and the rules in the test's own process, on a clock that the test moves."""

from statelog_processors.local import LocalProcessor
from tests.support.chains import START_US


class Folding:
    """feed() and wait() return each change of an alert as (rule, status, version). `alerts` has all."""

    def __init__(self, folder, rules=None):
        self.folder, self.rules, self.position, self.now_us = folder, folder / "rules.yml", 0, START_US
        self.alerts = []
        folder.mkdir(exist_ok=True)
        self.rules.write_text(rules or "rules: []")
        self.processor = LocalProcessor(folder, self.rules)
        self.wait(0)

    def feed(self, *records):
        for record in records:
            self.position += 1
            self.processor.process(record, self.position, self.now_us)
        return self.wait(0)

    def wait(self, seconds):
        self.now_us += round(seconds * 1_000_000)
        self.processor.tick(self.now_us, True)
        alerts = self.processor.take_alerts()
        self.alerts += alerts
        return [(alert.rule, alert.status, alert.version) for alert in alerts]

    def agent(self, agent_id="a"):
        return self.processor._agents.find(agent_id)

    def state(self, agent_id="a"):
        return self.agent(agent_id).fold.head.state

    def restart(self, save=True):
        if save:
            self.processor.save(everything=True)
            self.wait(0)
        self.close()
        self.processor = LocalProcessor(self.folder, self.rules)
        self.processor.tick(self.now_us, False)

    def close(self):
        self.processor.close()
