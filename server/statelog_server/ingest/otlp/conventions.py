"""What a span's attributes mean, in OpenTelemetry's GenAI conventions, old and new, and in OpenInference.

Neither has words for an approval, so those are read as each framework writes them.
"""

import ast
import hashlib
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.cause import Usage
from statelog_schemas.state import jsontext
from statelog_schemas.state.jsontext import Json
from statelog_server.ingest.otlp import wire
from statelog_server.ingest.otlp.messages import (
    Message,
    bounded,
    embedded,
    first_of,
    label,
    listed,
    messages_in,
    text_of,
    unflattened,
)
from statelog_server.ingest.otlp.spans import Role, TracedSpan
from statelog_server.ingest.otlp.wire import Attributes, WireSpan

# It leaves room within an agent's id for the name of a child.
CONVERSATION_BYTES_MAX = 300
ERROR_LENGTH_MAX = 8000
PROMPT_MESSAGES_MAX = 1000
QUESTIONS_MAX = 100

_KINDS: dict[str, Role] = {
    # gen_ai.operation.name, and llm.request.type before it
    "chat": "model",
    "generate_content": "model",
    "text_completion": "model",
    "completion": "model",
    "execute_tool": "tool",
    "invoke_agent": "agent",
    "invoke_workflow": "step",
    # openinference.span.kind, and traceloop.span.kind
    "llm": "model",
    "tool": "tool",
    "agent": "agent",
    "chain": "step",
    "workflow": "step",
    "task": "step",
}
_KIND_NAMES = ("openinference.span.kind", "gen_ai.operation.name", "llm.request.type", "traceloop.span.kind")
_CONVERSATION_NAMES = (
    "gen_ai.conversation.id",
    "session.id",
    "gcp.vertex.agent.session_id",
    "traceloop.association.properties.session_id",
    "traceloop.association.properties.thread_id",
)
_MODEL_NAMES = (
    "gen_ai.response.model",
    "gen_ai.request.model",
    "llm.response.model_name",
    "llm.model_name",
    "llm.request.model_name",
)
_USAGE_NAMES = {
    "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output_tokens": (
        "gen_ai.usage.output_tokens",
        "gen_ai.usage.completion_tokens",
        "llm.token_count.completion",
    ),
    "cache_read_tokens": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "gen_ai.usage.details.cache_read_tokens",
        "llm.token_count.prompt_details.cache_read",
    ),
    "cache_write_tokens": (
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_write.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
        "gen_ai.usage.details.cache_write_tokens",
        "llm.token_count.prompt_details.cache_write",
    ),
    "cost_usd": ("llm.cost.total", "gen_ai.usage.cost"),
    "provider": ("gen_ai.provider.name", "llm.provider", "gen_ai.system", "llm.system"),
}
# The conventions name a product, where the price list names its maker.
_PROVIDERS = {
    "gcp": "google",
    "gemini": "google",
    "vertex_ai": "google",
    "az": "azure",
    "mistral_ai": "mistral",
}
_TAG_NAMES = {
    "service": ("service.name",),
    "environment": ("deployment.environment.name", "deployment.environment"),
    "user": ("user.id", "enduser.id"),
}
_MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
# These carry attributes that the span itself may also have.
_DETAIL_EVENTS = (
    "gen_ai.client.inference.operation.details",
    "gen_ai.content.prompt",
    "gen_ai.content.completion",
)
_CANCELLATIONS = ("CancelledError", "KeyboardInterrupt", "GeneratorExit", "RunCancelled", "AbortError")
_INTERRUPTS, _DEFERRALS = ("GraphInterrupt", "NodeInterrupt"), ("ApprovalRequired", "CallDeferred")
# These exceptions steer a run, and are no failure.
_SIGNALS = (*_INTERRUPTS, *_DEFERRALS, "ParentCommand")


class Export(NamedTuple):
    """A request's spans, and how many more it had that cannot be used, with the reason for the first."""

    spans: list[TracedSpan]
    rejected: int
    reason: str


def read_export(wire_spans: Iterable[WireSpan]) -> Export:
    spans, rejected, reason = [], 0, ""
    for given in wire_spans:
        if problem := given.problem():
            rejected, reason = rejected + 1, reason or f"The span {given.name[:100]!r} {problem}."
        else:
            spans.append(_understood(given))
    return Export(spans, rejected, reason)


def spans_in_json(document: Json) -> list[TracedSpan]:
    """Those of a parsed ExportTraceServiceRequest. Raises InvalidInput unless each of them can be used."""
    return _whole(read_export(wire.json_spans(document)))


def spans_in_protobuf(body: bytes) -> list[TracedSpan]:
    """Those of an ExportTraceServiceRequest. Raises InvalidInput unless each of them can be used."""
    return _whole(read_export(wire.protobuf_spans(body)))


def _whole(export: Export) -> list[TracedSpan]:
    if export.rejected:
        raise InvalidInput(export.reason)
    return export.spans


def _understood(given: WireSpan) -> TracedSpan:
    for name, facts in given.events:
        if name in _DETAIL_EVENTS:
            given.attributes = facts | given.attributes
    attributes = given.attributes
    span = TracedSpan(
        trace_id=given.trace_id,
        id=given.span_id,
        parent_id="" if given.parent_id == given.span_id else given.parent_id,
        has_remote_parent=given.has_remote_parent,
        start_us=given.start_us,
        end_us=max(given.start_us, given.end_us),
        role=_role(attributes),
        agent=label(first_of(attributes, "gen_ai.agent.name", "agent.name", "agent_name")),
        conversation=_conversation(first_of(attributes, *_CONVERSATION_NAMES)),
        is_nested="pydantic_ai.root_conversation_id" in attributes,
        is_logged="statelog.agent_id" in attributes,
        is_failed_attempt="pydantic_ai.model_request.attempt" in attributes,
    )
    _read_outcome(span, given)
    if span.role == "other":
        return span
    for tag, names in _TAG_NAMES.items():
        text = label(first_of(attributes, *names) or first_of(given.resource, *names))
        if text and not text.startswith("unknown_service"):
            span.tags[tag] = text
    if span.role == "model":
        _read_model(span, given)
    elif span.role == "tool":
        _read_tool(span, given)
    else:
        _read_work(span, given)
    _read_approvals(span, given)
    return span


def _role(attributes: Attributes) -> Role:
    kind = label(first_of(attributes, *_KIND_NAMES)).lower()
    if not kind:
        # Before operations had names, the attributes alone told what a span was.
        if "gen_ai.tool.name" in attributes:
            return "tool"
        if "gen_ai.request.model" in attributes:
            return "model"
        return "agent" if "agent_name" in attributes and "model_name" in attributes else "other"
    if kind == "retriever" and "tool.name" in attributes:
        return "tool"
    # When all of pydantic-ai's fallback models fail, each has its own span.
    if str(first_of(attributes, *_MODEL_NAMES)).startswith("fallback:") and kind == "chat":
        return "other"
    # Google ADK adds a span that only gathers the results of tools which have their own.
    return "other" if attributes.get("gen_ai.tool.name") == "(merged tools)" else _KINDS.get(kind, "other")


def _conversation(given: Json) -> str:
    raw = str(given).encode() if type(given) in (str, int) else b""
    if len(raw) > CONVERSATION_BYTES_MAX:
        raw = raw[: CONVERSATION_BYTES_MAX - 17] + b"-" + hashlib.sha256(raw).hexdigest()[:16].encode()
    return raw.decode(errors="ignore")


def _exception(given: WireSpan) -> tuple[str, str]:
    """The class and the message of the last one."""
    facts = next((facts for name, facts in reversed(given.events) if name == "exception"), {})
    kind = label(facts.get("exception.type") or given.attributes.get("error.type"))
    return kind.rpartition(".")[2], str(facts.get("exception.message") or "")


def _read_outcome(span: TracedSpan, given: WireSpan) -> None:
    kind, message = _exception(given)
    if (given.failed or "error.type" in given.attributes) and kind not in _SIGNALS:
        error = f"{kind}: {message}" if kind and message else given.status_message or kind or message
        span.error = (error or "The span has the status ERROR.")[:ERROR_LENGTH_MAX]
        span.was_cancelled = kind in _CANCELLATIONS


def _read_model(span: TracedSpan, given: WireSpan) -> None:
    attributes = given.attributes
    span.name = label(
        first_of(attributes, *_MODEL_NAMES)
        or first_of(embedded(attributes.get("llm.invocation_parameters")), "model", "model_name")
    )
    span.call_id, span.usage = label(attributes.get("gen_ai.response.id")), _usage(attributes)
    prompt, span.reply = _exchange(given)
    system = [each for each in prompt if each["role"] == "system"]
    span.system = bounded(
        text_of(messages_in(attributes.get("gen_ai.system_instructions"), "system") or system)
    )
    span.prompt = [each for each in prompt if each["role"] != "system"][-PROMPT_MESSAGES_MAX:]


def _usage(attributes: Attributes) -> dict[str, Json]:
    figures = {name: first_of(attributes, *names) for name, names in _USAGE_NAMES.items()}
    provider = label(figures.pop("provider")).lower().partition(".")[0]
    for name, figure in figures.items():
        if type(figure) is str:
            with suppress(ValueError):
                figures[name] = float(figure)
    usage = Usage.reported(_PROVIDERS.get(provider, provider), **figures).known()
    # Older instrumentation passes on Anthropic's count, which leaves out the cached tokens.
    cached = usage.get("cache_read_tokens", 0) + usage.get("cache_write_tokens", 0)
    if usage.get("input_tokens", cached) < cached:
        usage["input_tokens"] += cached
    return usage


def _exchange(given: WireSpan) -> tuple[list[Message], list[Message]]:
    """What a model was given and what it said, from the first form that has each."""
    attributes, events = given.attributes, list(given.events)
    # Version 1 of pydantic-ai's format has the events in an attribute.
    for each in listed(embedded(attributes.get("events"))):
        if type(each) is dict:
            events.append((label(each.get("event.name")), each))
    asked, said = [], []
    for name, facts in events:
        body = embedded(facts.get("gen_ai.event.content", facts))
        if name in _MESSAGE_EVENTS and type(body) is dict:
            asked.append({"role": _MESSAGE_EVENTS[name], **body})
        elif name == "gen_ai.choice" and type(body) is dict:
            message = embedded(body.get("message", body))
            said.append(message if type(message) is dict else {"content": message})
    prompts = (
        attributes.get("gen_ai.input.messages"),
        unflattened(attributes, "llm.input_messages"),
        unflattened(attributes, "gen_ai.prompt") or attributes.get("gen_ai.prompt"),
        asked,
        first_of(embedded(attributes.get("gcp.vertex.agent.llm_request")), "contents"),
        attributes.get("llm.prompts")
        or [first_of(first_of(each, "prompt"), "text") for each in unflattened(attributes, "llm.prompts")],
        _plain_text(attributes.get("input.value")),
    )
    replies = (
        attributes.get("gen_ai.output.messages"),
        unflattened(attributes, "llm.output_messages"),
        unflattened(attributes, "gen_ai.completion") or attributes.get("gen_ai.completion"),
        said,
        first_of(embedded(attributes.get("gcp.vertex.agent.llm_response")), "content"),
        [first_of(first_of(each, "completion"), "text") for each in unflattened(attributes, "llm.choices")],
        _plain_text(attributes.get("output.value")),
    )
    prompt: list[Message] = next(filter(None, (messages_in(form, "user") for form in prompts)), [])
    reply: list[Message] = next(filter(None, (messages_in(form, "assistant") for form in replies)), [])
    # With the Responses API, a user's first text is given only as the input, beside the instructions.
    if all(each["role"] == "system" for each in prompt):
        prompt += messages_in(prompts[-1], "user")
    return prompt, reply


def _plain_text(value: Json) -> str | None:
    return value if type(embedded(value)) is str else None


def _read_tool(span: TracedSpan, given: WireSpan) -> None:
    attributes = given.attributes
    named = label(first_of(attributes, "gen_ai.tool.name", "tool.name", "traceloop.entity.name"))
    span.name = named or label(given.name.removeprefix("execute_tool "))
    span.call_id = label(first_of(attributes, "gen_ai.tool.call.id", "tool.id", "tool_call.id"))
    arguments = first_of(
        attributes,
        *("gen_ai.tool.call.arguments", "tool_arguments", "gcp.vertex.agent.tool_call_args"),
        *("input.value", "traceloop.entity.input"),
    )
    result = first_of(
        attributes,
        *("gen_ai.tool.call.result", "tool_response", "gcp.vertex.agent.tool_response"),
        *("output.value", "traceloop.entity.output"),
    )
    arguments, result = embedded(arguments), embedded(result)
    # LangChain gives its whole ToolMessage.
    if first_of(result, "type") == "tool" and first_of(message := result.get("data", result), "tool_call_id"):
        span.call_id, result = (
            span.call_id or label(message["tool_call_id"]),
            embedded(message.get("content")),
        )
        if message.get("status") == "error":
            span.error = span.error or str(result)[:ERROR_LENGTH_MAX]
    span.input, span.output = bounded(arguments), None if span.error else bounded(result)
    if not named and given.name.startswith("handoff to "):
        span.role, span.name = "handoff", span.name.removeprefix("handoff to ")
    elif span.name == "transfer_to_agent":
        span.role, span.name = "handoff", label(first_of(arguments, "agent_name"))
    elif given.scope.endswith(".openai_agents"):
        span.may_wait = arguments is not None and "output.value" not in attributes and not span.error


def _read_work(span: TracedSpan, given: WireSpan) -> None:
    """An agent's span, or a step's."""
    attributes = given.attributes
    if span.role == "agent" and not span.agent:
        if "gen_ai.operation.name" in attributes:
            span.agent = label(attributes.get("gen_ai.agent.id") or given.name.removeprefix("invoke_agent "))
        else:
            # OpenInference also gives this kind to whole workflows, and to any node with "agent" in its name.
            span.role = "step"
    span.name = (
        span.agent if span.role == "agent" else label(attributes.get("gen_ai.workflow.name") or given.name)
    )
    said = messages_in(attributes.get("gen_ai.input.messages"), "user")
    value = embedded(first_of(attributes, "input.value", "traceloop.entity.input"))
    text = text_of([each for each in said[-1:] if each["role"] == "user"]) or (
        first_of(value, "input", "question", "query", "prompt") if type(value) is dict else value
    )
    span.input = bounded(text) if type(text) is str and text else None
    # The model calls of an agent that runs elsewhere have no spans. Those of a local one are summed here.
    if span.role == "agent" and given.is_client and "input_tokens" in (usage := _usage(attributes)):
        span.usage = usage | {"model": label(first_of(attributes, *_MODEL_NAMES))}
        span.reply = messages_in(attributes.get("gen_ai.output.messages"), "assistant")
    # LangGraph's Command.
    if first_of(value, "resume") is not None and "goto" in value:
        span.answers[""] = bounded(value["resume"])


def _read_approvals(span: TracedSpan, given: WireSpan) -> None:
    attributes, (kind, message) = given.attributes, _exception(given)
    if kind in _INTERRUPTS:
        span.waits = True
        name = span.name if span.role == "tool" else ""
        span.questions = [{"id": key, "name": name, "input": value} for key, value in _interrupts(message)]
    elif (
        span.role == "tool"
        and (deferral := attributes.get("pydantic_ai.tool.deferral.name", kind)) in _DEFERRALS
    ):
        span.waits = True
        if deferral == "ApprovalRequired":
            span.questions = [{"id": span.call_id, "name": span.name, "input": span.input}]
    # A run of pydantic-ai that has to wait gives its DeferredToolRequests as its result.
    result = embedded(attributes.get("final_result"))
    if type(result) is dict and {"calls", "approvals"} <= result.keys():
        requests = [each for each in listed(result["approvals"]) if first_of(each, "tool_call_id")]
        span.waits = bool(requests or any(first_of(each, "tool_call_id") for each in listed(result["calls"])))
        span.questions = [
            {
                "id": label(each["tool_call_id"]),
                "name": label(each.get("tool_name")),
                "input": bounded(embedded(each.get("args"))),
            }
            for each in requests[:QUESTIONS_MAX]
        ]
    for name, facts in given.events:
        if name == "pydantic_ai.approval.decision":
            approved = facts.get("pydantic_ai.approval.approved") is True
            span.answers[label(facts.get("gen_ai.tool.call.id"))] = approved


def _interrupts(message: str) -> list[tuple[str, Json]]:
    """The id and the value of each, from a text such as `(Interrupt(value='Pay?', id='7c77'),)`."""
    found: list[tuple[str, Json]] = []
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        for node in ast.walk(ast.parse(message[:20_000], mode="eval")):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Interrupt":
                given = {each.arg: _literal(each.value) for each in node.keywords}
                found.append((label(given.get("id")), given.get("value")))
    return found[:QUESTIONS_MAX] or [(hashlib.sha256(message.encode()).hexdigest()[:32], bounded(message))]


def _literal(node: ast.expr) -> Json:
    try:
        return bounded(jsontext.loads(jsontext.dumps(ast.literal_eval(node))))
    except (ValueError, TypeError):
        return ast.unparse(node)
