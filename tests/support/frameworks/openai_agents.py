import asyncio

from agents import (
    Agent,
    RunConfig,
    Runner,
    RunState,
    SQLiteSession,
    Usage,
    function_tool,
    set_trace_processors,
)
from agents.run import set_default_agent_runner
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from statelog.integrations.openai_agents import instrument
from tests.support.frameworks.script import (
    INPUT_TOKENS,
    MODEL,
    NEEDS_APPROVAL,
    OUTPUT_TOKENS,
    SYSTEM_PROMPT,
    Driver,
)

# The SDK's own processor would send traces to OpenAI.
set_trace_processors([])


def model_for(script, **options):
    def respond(request):
        items = [each for each in request.input if isinstance(each, dict) and "call_id" in each]
        results = [(each["call_id"], each["output"]) for each in items if "output" in each]
        reply = script.next([each["call_id"] for each in items], results)
        # An agent that is used as a tool takes its task as `input`.
        for call in (each for each in reply.calls if each[1] == "research"):
            call[2]["input"] = call[2].pop("request")
        calls = [function_call(name, args, call_id=call_id) for call_id, name, args in reply.calls]
        usage = Usage(requests=1, input_tokens=INPUT_TOKENS, output_tokens=OUTPUT_TOKENS)
        model.enqueue(ModelStep(responder=respond))
        return ModelStep(output=calls or [assistant_message(reply.text)], usage=usage)

    model = ScriptedModel([ModelStep(responder=respond)] * 5, **options)
    model.model = MODEL
    return model


def agent_for(name, script, tools, *more, **options):
    made = [function_tool(each, needs_approval=each.__name__ == NEEDS_APPROVAL) for each in tools]
    model = model_for(script, emit_traces=True)
    return Agent(name=name, instructions=SYSTEM_PROMPT, model=model, tools=[*made, *more], **options)


class Scripted(Driver):
    def build(self):
        self.session, self.saved, more = SQLiteSession(self.agent_id), None, []
        if self.helper_script:
            helper = agent_for("helper", self.helper_script, self.tools)
            more = [helper.as_tool("research", "Ask a helper.", max_turns=1000)]
        self.agent = agent_for("shop", self.script, self.tools, *more)

    def use(self, log):
        self.runner = None if log is None else instrument(log, **self.options)

    def begin(self):
        """Returns the options of a run. The runner is the process's, and tests take turns at it."""
        set_default_agent_runner(self.runner)
        return {"session": self.session, "max_turns": 1000, "run_config": RunConfig(group_id=self.agent_id)}

    async def given(self, text, approves):
        if text is not None:
            return text
        state = await RunState.from_string(self.agent, self.saved)
        for each in state.get_interruptions():
            state.approve(each) if approves else state.reject(each)
        return state

    def keep(self, result):
        self.saved = result.to_state().to_string() if result.interruptions else None
        return result.final_output

    def run_sync(self, text=None, approves=None):
        return self.keep(Runner.run_sync(self.agent, asyncio.run(self.given(text, approves)), **self.begin()))

    async def arun(self, text=None, approves=None):
        given = await self.given(text, approves)
        if self.style != "stream":
            return self.keep(await Runner.run(self.agent, given, **self.begin()))
        result = Runner.run_streamed(self.agent, given, **self.begin())
        async for _ in result.stream_events():
            pass
        return self.keep(result)
