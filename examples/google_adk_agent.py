"""A Google ADK agent under statelog. Its model is a script, so it needs no key.

Start `statelog serve`, then: python examples/google_adk_agent.py [URL]
"""

import asyncio
import sys
import uuid
from collections.abc import AsyncGenerator

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types

import statelog
from statelog.integrations.google_adk import StatelogPlugin


def find_order(order: str) -> str:
    """Say where an order is."""
    return f"Order {order} left the warehouse today."


class Script(BaseLlm):
    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        part = types.Part(text="It left today.")
        if len(llm_request.contents) == 1:
            part = types.Part.from_function_call(name="find_order", args={"order": "7"})
        usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=900, candidates_token_count=40)
        yield LlmResponse(content=types.ModelContent([part]), usage_metadata=usage)


agent = LlmAgent(
    name="support", model=Script(model="gemini-2.5-flash"), instruction="Help.", tools=[find_order]
)

url, chat = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8470", f"chat-{uuid.uuid4().hex[:8]}"
with statelog.Log(url) as log:
    app = App(
        name="support", root_agent=agent, plugins=[StatelogPlugin(log)]
    )  # The plugin is all that is added.
    asyncio.run(InMemoryRunner(app=app).run_debug("Where is order 7?", session_id=chat, quiet=True))

history = statelog.History(url)
history.sync()
for call in history.sql(f"SELECT * FROM calls WHERE agent_id = '{chat}' ORDER BY version"):
    print(call["kind"], call["name"], call["input"], call["output"], call["cost_usd"] or "")
