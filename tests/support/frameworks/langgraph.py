import functools
import json
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, SystemMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from statelog.integrations.langgraph import logged
from tests.support.frameworks.script import (
    INPUT_TOKENS,
    MODEL,
    NEEDS_APPROVAL,
    OUTPUT_TOKENS,
    SYSTEM_PROMPT,
    Driver,
)

USAGE = {
    "input_tokens": INPUT_TOKENS,
    "output_tokens": OUTPUT_TOKENS,
    "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
}


class ScriptedChat(BaseChatModel):
    script: Any
    model_name: str = MODEL

    @property
    def _llm_type(self):
        return "scripted"

    def _reply_to(self, messages):
        asked = [call["id"] for each in messages for call in getattr(each, "tool_calls", ())]
        return self.script.next(
            asked, [(each.tool_call_id, each.content) for each in messages if each.type == "tool"]
        )

    def _generate(self, messages, stop=None, run_manager=None, **_):
        reply = self._reply_to(messages)
        calls = [{"id": call_id, "name": name, "args": args} for call_id, name, args in reply.calls]
        said = AIMessage(
            reply.text, tool_calls=calls, usage_metadata=USAGE, response_metadata={"model_name": MODEL}
        )
        return ChatResult(generations=[ChatGeneration(message=said)])

    def _stream(self, messages, stop=None, run_manager=None, **_):
        reply = self._reply_to(messages)
        for letter in reply.text:
            yield ChatGenerationChunk(message=AIMessageChunk(letter))
        calls = [
            {"id": call_id, "name": name, "args": json.dumps(args), "index": index}
            for index, (call_id, name, args) in enumerate(reply.calls)
        ]
        last = AIMessageChunk(
            "", tool_call_chunks=calls, usage_metadata=USAGE, response_metadata={"model_name": MODEL}
        )
        yield ChatGenerationChunk(message=last)


def as_tool(function):
    @functools.wraps(function)
    def asking(**arguments):
        if not interrupt(arguments):
            raise PermissionError("The call was rejected.")
        return function(**arguments)

    return tool(asking if function.__name__ == NEEDS_APPROVAL else function)


def builder_for(script, tools):
    chat = ScriptedChat(script=script)

    def model(state):
        return {"messages": [chat.invoke([SystemMessage(SYSTEM_PROMPT), *state["messages"]])]}

    async def amodel(state):
        return {"messages": [await chat.ainvoke([SystemMessage(SYSTEM_PROMPT), *state["messages"]])]}

    builder = StateGraph(MessagesState).add_node("model", RunnableLambda(model, amodel))
    builder.add_node("tools", ToolNode([*map(as_tool, tools)], handle_tool_errors=True))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition)
    return builder.add_edge("tools", "model")


class Scripted(Driver):
    def build(self):
        self.saver, tools = InMemorySaver(), list(self.tools)
        self.config = {"configurable": {"thread_id": self.agent_id}, "recursion_limit": 1000}
        if self.helper_script:
            helper = builder_for(self.helper_script, tools).compile()

            def research(request: str) -> str:
                """Ask a helper."""
                return helper.invoke({"messages": [request]})["messages"][-1].content

            tools.append(research)
        self.builder = builder_for(self.script, tools)

    def use(self, log):
        graph = self.builder.compile(checkpointer=self.saver)
        self.graph = graph if log is None else logged(graph, log, **self.options)

    def given(self, text, approves):
        return Command(resume=approves) if text is None else {"messages": [text]}

    def run_sync(self, text=None, approves=None):
        return self.graph.invoke(self.given(text, approves), self.config)["messages"][-1].content

    async def arun(self, text=None, approves=None):
        given = self.given(text, approves)
        if self.style != "stream":
            return (await self.graph.ainvoke(given, self.config))["messages"][-1].content
        async for _ in self.graph.astream(given, self.config, stream_mode="messages"):
            pass
        return (await self.graph.aget_state(self.config)).values["messages"][-1].content
