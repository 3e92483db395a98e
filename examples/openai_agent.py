"""An agent of the OpenAI Agents SDK under statelog. Its model is a script, so it needs no key.

Start `statelog serve`, then: python examples/openai_agent.py [URL]
"""

import sys
import uuid

from agents import Agent, Runner, SQLiteSession, Usage, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

import statelog
from statelog.integrations.openai_agents import instrument

set_tracing_disabled(True)


@function_tool
def find_order(order: str) -> str:
    """Say where an order is."""
    return f"Order {order} left the warehouse today."


replies = [[function_call("find_order", {"order": "7"}, call_id="c1")], [assistant_message("It left today.")]]
model = ScriptedModel(replies, default_usage=Usage(requests=1, input_tokens=900, output_tokens=40))
agent = Agent(name="support", instructions="Help with orders.", model=model, tools=[find_order])

url, chat = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8470", f"chat-{uuid.uuid4().hex[:8]}"
with statelog.Log(url) as log:
    instrument(log)  # The one line that is added.
    Runner.run_sync(agent, "Where is order 7?", session=SQLiteSession(chat))

history = statelog.History(url)
history.sync()
for call in history.sql(f"SELECT * FROM calls WHERE agent_id = '{chat}' ORDER BY version"):
    print(call["kind"], call["name"], call["input"], call["output"], call["cost_usd"] or "")
