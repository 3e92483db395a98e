"""A pydantic-ai agent under statelog. Its model is a script, so it needs no key.

Start `statelog serve`, then: python examples/pydantic_ai_agent.py [URL]
"""

import sys
import uuid

from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

import statelog
from statelog.integrations.pydantic_ai import StatelogCapability


def find_order(order: str) -> str:
    """Say where an order is."""
    return f"Order {order} left the warehouse today."


def reply(messages: list[ModelMessage], _: AgentInfo) -> ModelResponse:
    if len(messages) == 1:
        return ModelResponse([ToolCallPart("find_order", {"order": "7"})])
    return ModelResponse([TextPart("It left today.")])


url, chat = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8470", f"chat-{uuid.uuid4().hex[:8]}"
with statelog.Log(url) as log:
    agent = Agent(
        FunctionModel(reply, model_name="gpt-4o"),
        name="support",
        instructions="Help with orders.",
        tools=[find_order],
        capabilities=[StatelogCapability(log)],  # The one line that is added.
    )
    agent.run_sync("Where is order 7?", conversation_id=chat)

history = statelog.History(url)
history.sync()
for call in history.sql(f"SELECT * FROM calls WHERE agent_id = '{chat}' ORDER BY version"):
    print(call["kind"], call["name"], call["input"], call["output"], call["cost_usd"] or "")
