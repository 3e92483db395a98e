import functools
import json
from contextlib import asynccontextmanager, contextmanager

from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    Tool,
    UsageLimits,
    capture_run_messages,
)
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage

from statelog import Stopped
from statelog.integrations.pydantic_ai import StatelogCapability
from tests.support.frameworks.script import (
    INPUT_TOKENS,
    MODEL,
    NEEDS_APPROVAL,
    OUTPUT_TOKENS,
    SYSTEM_PROMPT,
    Driver,
)


class MeteredModel(FunctionModel):
    """FunctionModel estimates the tokens of a stream. This reports those of the script."""

    @asynccontextmanager
    async def request_stream(self, *arguments, **keywords):
        async with super().request_stream(*arguments, **keywords) as stream:
            events = stream._get_event_iterator

            async def metered():
                async for event in events():
                    yield event
                stream._usage = RequestUsage(input_tokens=INPUT_TOKENS, output_tokens=OUTPUT_TOKENS)

            stream._get_event_iterator = metered
            yield stream


def model_for(script, model_name=MODEL):
    def reply_to(messages):
        parts = [part for each in messages for part in each.parts if hasattr(part, "tool_call_id")]
        results = [(each.tool_call_id, each.content) for each in parts if each.part_kind != "tool-call"]
        return script.next([each.tool_call_id for each in parts], results)

    async def respond(messages, info):
        reply = reply_to(messages)
        calls = [ToolCallPart(name, args, call_id) for call_id, name, args in reply.calls]
        usage = RequestUsage(input_tokens=INPUT_TOKENS, output_tokens=OUTPUT_TOKENS)
        return ModelResponse(calls or [TextPart(reply.text)], usage=usage)

    async def stream(messages, info):
        reply = reply_to(messages)
        for letter in reply.text:
            yield letter
        for index, (call_id, name, args) in enumerate(reply.calls):
            yield {index: DeltaToolCall(name, json.dumps(args), tool_call_id=call_id)}

    return MeteredModel(respond, stream_function=stream, model_name=model_name)


def as_tool(function):
    @functools.wraps(function)
    def reporting(**arguments):
        try:
            return function(**arguments)
        except Exception as error:
            raise ToolFailed(str(error)) from error

    return Tool(reporting, requires_approval=function.__name__ == NEEDS_APPROVAL)


class Scripted(Driver):
    def build(self):
        self.saved, self.questions = b"[]", []

    def use(self, log):
        capabilities = [] if log is None else [StatelogCapability(log, **self.options)]

        def agent_for(name, script):
            return Agent(
                model_for(script),
                name=name,
                instructions=SYSTEM_PROMPT,
                tools=[*map(as_tool, self.tools)],
                output_type=[str, DeferredToolRequests],
                capabilities=capabilities,
            )

        self.agent = agent_for("shop", self.script)
        if self.helper_script:
            helper = agent_for("helper", self.helper_script)

            @self.agent.tool_plain
            async def research(request: str) -> str:
                """Ask a helper."""
                return (await helper.run(request)).output

    def options_for(self, approves):
        answers = DeferredToolResults(approvals=dict.fromkeys(self.questions, approves))
        return {
            "message_history": ModelMessagesTypeAdapter.validate_json(self.saved),
            "conversation_id": self.agent_id,
            "deferred_tool_results": None if approves is None else answers,
            "usage_limits": UsageLimits(request_limit=1000),
        }

    def keep(self, result, output):
        self.saved = result.all_messages_json()
        self.questions = [each.tool_call_id for each in getattr(output, "approvals", ())]
        return output

    def run_sync(self, text=None, approves=None):
        with self.keeping_if_stopped():
            result = self.agent.run_sync(text, **self.options_for(approves))
        return self.keep(result, result.output)

    async def arun(self, text=None, approves=None):
        with self.keeping_if_stopped():
            return await self.answered(text, approves)

    @contextmanager
    def keeping_if_stopped(self):
        with capture_run_messages() as messages:
            try:
                yield
            except Stopped:
                self.saved = ModelMessagesTypeAdapter.dump_json(messages)
                raise

    async def answered(self, text, approves):
        if self.style != "stream":
            result = await self.agent.run(text, **self.options_for(approves))
            return self.keep(result, result.output)
        async with self.agent.run_stream(text, **self.options_for(approves)) as result:
            output = await result.get_output()
        return self.keep(result, output)
