"""What a scripted model says, the tools that it has, and what every framework's driver does."""

import asyncio
import itertools
from dataclasses import dataclass, field

MODEL, SYSTEM_PROMPT = "gpt-4o", "You work for a shop."
INPUT_TOKENS, OUTPUT_TOKENS = 100, 10


@dataclass
class Say:
    text: str


class Use:
    """Calls side by side, each a tool's name and its arguments. `call_id` gives them all one id."""

    def __init__(self, *calls, call_id=None):
        self.calls, self.call_id = calls, call_id


@dataclass
class Fail:
    message: str


class RateLimited(Exception):
    pass


@dataclass
class Reply:
    text: str = ""
    # Each is an id, a name and arguments.
    calls: list = field(default_factory=list)


class Script:
    """A model's replies in turn. Each uses INPUT_TOKENS and OUTPUT_TOKENS."""

    _ids = itertools.count(1)

    def __init__(self, replies):
        self._replies = iter(replies)
        # By the id of each call in the latest prompt, the text of its result, or None if it had none.
        self.results = {}

    def next(self, asked=(), results=()):
        self.results = dict.fromkeys(asked) | {call_id: str(result) for call_id, result in results}
        match reply := next(self._replies):
            case Fail(message):
                raise RateLimited(message)
            case Say(text):
                return Reply(text)
        return Reply(
            calls=[
                (reply.call_id or f"call_{next(self._ids)}", name, dict(args)) for name, args in reply.calls
            ]
        )


def lookup(order: str) -> str:
    """Say where an order is."""
    return f"Order {order} has shipped."


def note(text: str) -> str:
    """Keep a note."""
    return "Noted."


def refund(order: str) -> str:
    """Refund an order."""
    raise ValueError(f"Order {order} is too old.")


def payout(amount: int) -> str:
    """Pay someone. A person must approve."""
    return f"Paid {amount}."


TOOLS = (lookup, note, refund, payout)
NEEDS_APPROVAL = "payout"


class Driver:
    """One conversation, whose id is `agent_id`.

    A tool's exception goes back to the model. With `helper`, the tool `research(request)` runs a sub-agent
    that has those replies and the same tools. `style` is sync, async or stream. With `log=None` the
    framework runs without our adapter. `options` go to the adapter.
    """

    def __init__(self, log, agent_id, replies, *, tools=TOOLS, helper=None, style="async", **options):
        self.agent_id, self.tools, self.style, self.options = agent_id, tools, style, options
        self.script = Script(replies)
        self.helper_script = None if helper is None else Script(helper)
        self.build()
        self.use(log)

    def build(self):
        """Make what keeps the conversation between runs."""

    def use(self, log):
        """Go on as another process would, with another Log and a new adapter."""
        raise NotImplementedError

    async def arun(self, text=None, approves=None):
        """One run, with a user's text or a person's answer. Returns the last text of the model."""
        raise NotImplementedError

    def run_sync(self, text=None, approves=None):
        raise NotImplementedError

    def say(self, text):
        return self.run_sync(text) if self.style == "sync" else asyncio.run(self.arun(text))

    def answer(self, approves):
        return (
            self.run_sync(None, approves) if self.style == "sync" else asyncio.run(self.arun(None, approves))
        )
