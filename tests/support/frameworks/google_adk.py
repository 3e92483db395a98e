import asyncio
from typing import Any

from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.tools import FunctionTool
from google.adk.tools.agent_tool import AgentTool
from google.genai import types

from statelog.integrations.google_adk import StatelogPlugin
from tests.support.frameworks.script import (
    INPUT_TOKENS,
    MODEL,
    NEEDS_APPROVAL,
    OUTPUT_TOKENS,
    SYSTEM_PROMPT,
    Driver,
)


class ScriptedLlm(BaseLlm):
    script: Any

    async def generate_content_async(self, llm_request, stream=False):
        parts = [part for each in llm_request.contents for part in each.parts or ()]
        asked = [each.function_call for each in parts if each.function_call]
        results = [each.function_response for each in parts if each.function_response]
        reply = self.script.next([each.id for each in asked], [(each.id, each.response) for each in results])
        for letter in reply.text if stream else "":
            yield LlmResponse(content=types.ModelContent(letter), partial=True)
        calls = [types.FunctionCall(id=call_id, name=name, args=args) for call_id, name, args in reply.calls]
        parts = [types.Part(function_call=each) for each in calls] or [types.Part(text=reply.text)]
        usage = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=INPUT_TOKENS, candidates_token_count=OUTPUT_TOKENS
        )
        yield LlmResponse(content=types.Content(role="model", parts=parts), usage_metadata=usage)


def agent_for(name, script, tools, *more, **options):
    made = [FunctionTool(each, require_confirmation=each.__name__ == NEEDS_APPROVAL) for each in tools]
    return LlmAgent(
        name=name,
        model=ScriptedLlm(model=MODEL, script=script),
        instruction=SYSTEM_PROMPT,
        tools=[*made, *more],
        on_tool_error_callback=lambda tool, args, tool_context, error: {"error": str(error)},
        **options,
    )


class Scripted(Driver):
    def build(self):
        self.sessions, self.questions, more = InMemorySessionService(), [], []
        asyncio.run(self.sessions.create_session(app_name="shop", user_id="u", session_id=self.agent_id))
        if self.helper_script:
            more = [AgentTool(agent_for("research", self.helper_script, self.tools))]
        self.agent = agent_for("shop", self.script, self.tools, *more)

    def use(self, log):
        plugins = [] if log is None else [StatelogPlugin(log, **self.options)]
        app = App(name="shop", root_agent=self.agent, plugins=plugins)
        self.runner = Runner(app=app, session_service=self.sessions)

    def options_for(self, text, approves):
        answers = [
            types.FunctionResponse(id=each, name="adk_request_confirmation", response={"confirmed": approves})
            for each in self.questions
        ]
        parts = (
            [types.Part(function_response=each) for each in answers]
            if text is None
            else [types.Part(text=text)]
        )
        mode = StreamingMode.SSE if self.style == "stream" else StreamingMode.NONE
        return {
            "user_id": "u",
            "session_id": self.agent_id,
            "new_message": types.Content(role="user", parts=parts),
            "run_config": RunConfig(streaming_mode=mode),
        }

    def keep(self, events):
        self.questions = [each for event in events for each in event.long_running_tool_ids or ()]
        return events[-1].content.parts[0].text

    def run_sync(self, text=None, approves=None):
        return self.keep(list(self.runner.run(**self.options_for(text, approves))))

    async def arun(self, text=None, approves=None):
        return self.keep([event async for event in self.runner.run_async(**self.options_for(text, approves))])
