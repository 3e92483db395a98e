"""A LangGraph agent under statelog. Its model is a script, so it needs no key.

Start `statelog serve`, then: python examples/langgraph_agent.py [URL]
"""

import sys
import uuid

from langchain_core.messages import AIMessage, AnyMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import statelog
from statelog.integrations.langgraph import logged


@tool
def find_order(order: str) -> str:
    """Say where an order is."""
    return f"Order {order} left the warehouse today."


def model(state: MessagesState) -> dict[str, list[AnyMessage]]:
    last = state["messages"][-1]
    if last.type == "tool":
        return {"messages": [AIMessage(last.content)]}
    return {
        "messages": [AIMessage("", tool_calls=[{"name": "find_order", "args": {"order": "7"}, "id": "c1"}])]
    }


builder = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([find_order]))
builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")

url, thread = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8470", f"chat-{uuid.uuid4().hex[:8]}"
with statelog.Log(url) as log:
    graph = logged(builder.compile(checkpointer=InMemorySaver()), log)  # The one line that changes.
    graph.invoke({"messages": [("user", "Where is order 7?")]}, {"configurable": {"thread_id": thread}})

history = statelog.History(url)
history.sync()
for record in history.log(thread):
    cause = record.cause.name if record.cause else ""
    print(record.version, record.intent, cause, *(op.path for op in record.ops))
