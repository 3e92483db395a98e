"""Has a real framework, with a scripted model, run one conversation and print the file that it saves.

The first turn calls `weather` for two cities side by side and then `broken`, which fails. The second turn
shows something of the framework's own. Run it as `python frameworks.py NAME`.
"""

import asyncio
import json
import sys


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Sunny in {city}"


def openai_agents():
    import agents
    from agents.usage import Usage
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

    def call(call_id, name, **arguments):
        return ResponseFunctionToolCall(
            type="function_call", call_id=call_id, name=name, arguments=json.dumps(arguments)
        )

    def say(text):
        content = [ResponseOutputText(type="output_text", text=text, annotations=[])]
        return ResponseOutputMessage(
            type="message", id="m", role="assistant", status="completed", content=content
        )

    script = [
        [say("Looking."), call("a", "weather", city="Oslo"), call("b", "weather", city="Rome")],
        [call("c", "broken")],
        [say("Both sunny.")],
        [call("d", "transfer_to_billing")],
        [say("Refunded.")],
    ]

    class Scripted(agents.Model):
        async def get_response(self, *_, **__):
            return agents.ModelResponse(output=script.pop(0), usage=Usage(), response_id=None)

        def stream_response(self, *_, **__):
            raise NotImplementedError

    def broken() -> str:
        raise RuntimeError("down")

    agents.set_tracing_disabled(True)
    tools = [agents.function_tool(weather), agents.function_tool(broken)]
    billing = agents.Agent(name="billing", model=Scripted())
    agent = agents.Agent(name="front", model=Scripted(), tools=tools, handoffs=[billing])
    first = agents.Runner.run_sync(agent, "Weather?")
    second = agents.Runner.run_sync(agent, [*first.to_input_list(), {"role": "user", "content": "Refund?"}])
    return json.dumps(second.to_input_list())


def pydantic_ai():
    from pydantic_ai import Agent, ModelRetry
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    script = [
        [
            TextPart("Looking."),
            ToolCallPart("weather", {"city": "Oslo"}, "a"),
            ToolCallPart("weather", '{"city": "Rome"}', "b"),
        ],
        [ToolCallPart("broken", {}, "c")],
        [TextPart("Both sunny.")],
        [ToolCallPart("final_result", {"response": 12}, "d")],
    ]

    def answer(*_):
        usage = RequestUsage(input_tokens=100, output_tokens=10, cache_read_tokens=40)
        return ModelResponse(script.pop(0), usage=usage)

    def broken() -> str:
        raise ModelRetry("down")

    agent = Agent(FunctionModel(answer, model_name="scripted"), instructions="Help.", tools=[weather, broken])
    first = agent.run_sync("Weather?")
    second = agent.run_sync("Refund?", message_history=first.all_messages(), output_type=int)
    return second.all_messages_json().decode()


def adk():
    from google.adk.agents import LlmAgent
    from google.adk.models import BaseLlm, LlmResponse
    from google.adk.runners import InMemoryRunner
    from google.adk.tools import FunctionTool, ToolContext
    from google.genai import types

    def call(name, **arguments):
        return types.Part.from_function_call(name=name, args=arguments)

    script = [
        [types.Part(text="Looking."), call("weather", city="Oslo"), call("weather", city="Rome")],
        [call("broken")],
        [types.Part(text="Both sunny.")],
        [call("transfer_to_agent", agent_name="billing")],
        [call("refund", amount=12)],
        [types.Part(text="Refunded.")],
    ]

    class Scripted(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            usage = types.GenerateContentResponseUsageMetadata(
                prompt_token_count=100,
                candidates_token_count=7,
                thoughts_token_count=3,
                cached_content_token_count=40,
            )
            content = types.Content(role="model", parts=script.pop(0))
            yield LlmResponse(content=content, usage_metadata=usage, model_version="scripted")

    def broken() -> dict:
        """Fails."""
        return {"error": "down"}

    def refund(amount: int, tool_context: ToolContext) -> str:
        """Pays back."""
        tool_context.state["balance"] -= amount
        return "Paid"

    async def converse():
        tools = [FunctionTool(refund, require_confirmation=True)]
        billing = LlmAgent(name="billing", model=Scripted(model="scripted"), tools=tools)
        agent = LlmAgent(
            name="front", model=Scripted(model="scripted"), tools=[weather, broken], sub_agents=[billing]
        )
        runner = InMemoryRunner(agent, app_name="shop")
        where = {"user_id": "u", "session_id": "s"}
        state = {"balance": 50, "plan": "gold", "password": "hunter2"}
        await runner.session_service.create_session(app_name="shop", state=state, **where)
        saved = []

        async def send(part):
            message = types.Content(role="user", parts=[part])
            events = [event async for event in runner.run_async(new_message=message, **where)]
            session = await runner.session_service.get_session(app_name="shop", **where)
            saved.append(session.model_dump(mode="json", by_alias=True, exclude_none=True))
            return events, session

        await send(types.Part(text="Weather?"))
        events, _ = await send(types.Part(text="Refund?"))
        [question] = [
            each
            for event in events
            for each in event.get_function_calls()
            if each.name == "adk_request_confirmation"
        ]
        answer = types.FunctionResponse(id=question.id, name=question.name, response={"confirmed": True})
        _, session = await send(types.Part(function_response=answer))
        # The session after each turn as ADK's web server gives it, and then the last in Python's spelling.
        return json.dumps([*saved, session.model_dump(mode="json")])

    return asyncio.run(converse())


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
