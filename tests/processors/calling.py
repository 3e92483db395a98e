"""Records as an adapter writes them, built without a framework."""

from statelog_processors.core.backtest import backtest
from statelog_processors.rules.loader import load_rules, parse_rules
from statelog_schemas.record.builder import RecordBuilder
from statelog_schemas.record.cause import Call
from statelog_schemas.record.marks import RunMark
from statelog_schemas.record.masking import Secrets
from statelog_schemas.state import values
from tests.support.chains import START_US


class Caller:
    """One agent. Each method logs some records, and returns the agent."""

    def __init__(self, agent_id="a", state=None, agent_type="test", start_us=START_US, tags=None, **first):
        self.builder = RecordBuilder(agent_id, "w1", Secrets(()), agent_type, tags)
        self.records, self.messages, self.time_us, self.keys, self.run = [], [], start_us, 0, None
        self.state = {"messages": []} if state is None else state
        self.log(**first)

    @property
    def version(self):
        return self.builder.head.version

    def log(self, cause=None, state=None, status=None, error=None, **options):
        self.state = self.state if state is None else state
        run = self.run and RunMark(self.run, status, error)
        self.time_us += 1_000_000
        live = values.encode(self.state)
        built = self.builder.build(live, cause=cause, time_us=self.time_us, run=run, **options)
        self.builder.accept(built)
        self.records.append(built.record)
        self.messages.append(built.message)
        return self

    def user(self, text="Please help."):
        self.run = f"run-{self.version}"
        return self.log(Call("user_input", input=text), status="running")

    def model(self, text=""):
        return self.log(Call("llm_call", "some-model", f"m{self.version}", output=text))

    def tools(self, *calls, order=None, together=False):
        """A model call, and the batch that it asks for. Each call is (name, input, output or exception)."""
        self.model(f"Attempt {self.version}")
        ended = []
        for name, given, result in calls:
            self.keys += 1
            fields = {"input": given, "key": f"k{self.keys}"}
            self.log(Call("tool_call", name, "call_0", stage="begun", **fields))
            fields["error" if isinstance(result, Exception) else "output"] = result
            ended.append(Call("tool_call", name, "call_0", stage="ended", **fields))
        ended = [ended[place] for place in order] if order else ended
        for cause in [ended] if together else ended:
            self.log(cause)
        return self

    def node(self, name, **writes):
        return self.log(state=self.state | writes, intent=name, ext={"checkpoint": f"c{self.version}"})


def alerts_of(*agents, rules=None):
    """What the rules in this text, or the defaults, fire on these agents."""
    records = sorted((each for agent in agents for each in agent.records), key=lambda each: each.time_us)
    return backtest(parse_rules(rules.encode()) if rules else load_rules(None), records)


def fired(*agents, rules=None):
    return [(alert.rule, alert.version) for alert in alerts_of(*agents, rules=rules)]
