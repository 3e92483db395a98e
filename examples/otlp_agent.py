"""An agent that is logged through OpenTelemetry, with no code of statelog's. Its model is a script.

pip install pydantic-ai-slim opentelemetry-sdk opentelemetry-exporter-otlp-proto-http
statelog serve
python examples/otlp_agent.py
statelog log otlp-example
"""

import sys

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8470"


def scripted(messages: list[ModelMessage], _: AgentInfo) -> ModelResponse:
    if isinstance(last := messages[-1].parts[-1], ToolReturnPart):
        return ModelResponse([TextPart(f"I looked it up. {last.content}")])
    return ModelResponse([ToolCallPart("lookup", {"order": "7"})])


def lookup(order: str) -> str:
    """Say where an order is."""
    return f"Order {order} has shipped."


provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{URL}/v1/traces")))
trace.set_tracer_provider(provider)
Agent.instrument_all()

agent = Agent(
    FunctionModel(scripted, model_name="gpt-4o"),
    name="shop",
    instructions="You work for a shop.",
    tools=[lookup],
)
print(agent.run_sync("Where is order 7?", conversation_id="otlp-example").output)
# This sends the spans that are still waiting for their batch.
provider.shutdown()
