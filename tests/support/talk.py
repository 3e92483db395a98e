"""Agents that send each other messages, in the shapes that strain causal reads."""

from statelog_schemas.record import RecordCause, Ref
from statelog_schemas.record.clocks import Stamp
from tests.support.chains import Chain

USER_INPUT = RecordCause("user_input", "chat")


def step(chain, **fields):
    chain.add_logged(chain.head.state, **fields)
    return Ref(chain.common["agent_id"], chain.head.version)


def tell(sender, receiver):
    """Log a send and its receive, and return the latter."""
    sent = step(sender, kind="send")
    news = (
        Stamp(*sent, sender.head.clock).passed_on().news_for(receiver.common["agent_id"], receiver.head.clock)
    )
    return step(receiver, kind="receive", parents=[sent], clock=news)


def asked(agent_id, **fields):
    """An agent whose version 1 is a user's input."""
    step(chain := Chain(agent_id, {}, **fields), cause=USER_INPUT)
    return chain


def rally(name, messages):
    """Two agents answer each other. Each shape gives its chains, the first with the input, and its end."""
    pair = [asked(f"{name}-a"), Chain(f"{name}-b", {})]
    return pair, [tell(pair[turn % 2], pair[1 - turn % 2]) for turn in range(messages)][-1]


def relay(name, messages):
    """Each agent hands on to a new one."""
    line = [asked(f"{name}-0"), *(Chain(f"{name}-{number + 1}", {}) for number in range(messages))]
    return line, [tell(line[number], line[number + 1]) for number in range(messages)][-1]


def fan(name, helpers):
    """A lead asks each of its helpers, and then hears from each."""
    lead = asked(f"{name}-lead")
    team = [Chain(f"{name}-{number}", {}, agent_type=name) for number in range(helpers)]
    for helper in team:
        tell(lead, helper)
    return [lead, *team], [tell(helper, lead) for helper in team][-1]
