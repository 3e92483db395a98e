"""A plain tool-calling loop under statelog. Its model is a script that gets stuck, so it needs no key.

Start `statelog serve`, then: python examples/tool_loop.py [URL]
"""

import sys
import time
import uuid

import statelog


def model(messages: list[dict[str, str]]) -> tuple[str, dict[str, str]] | None:
    """The next call, or None when it is done."""
    return ("search", {"query": "refund policy"}) if len(messages) < 5 else None


def search(query: str) -> str:
    return f"Nothing was found for {query}."


url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8470"
question = {"role": "user", "content": "Can I get a refund?"}
with (
    statelog.Log(url) as log,
    log.agent(f"loop-{uuid.uuid4().hex[:8]}", type="support", initial={"messages": [question]}) as agent,
):
    while call := model(agent.state["messages"]):
        name, arguments = call
        with agent.mutate("called_tool", cause=statelog.Cause("tool_call", name, input=arguments)) as state:
            state["messages"].append({"role": "tool", "content": search(**arguments)})

history = statelog.History(url)
for _ in range(100):
    if alerts := history.alerts(agent.id):
        sys.exit(print(f"{alerts[0].rule} at version {alerts[0].version}: {alerts[0].summary}"))
    time.sleep(0.1)
sys.exit("No alert came. Does the server run the default rules?")
