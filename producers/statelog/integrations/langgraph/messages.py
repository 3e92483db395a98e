"""The calls that LangChain's messages tell of."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from langchain_core.messages import ToolMessage

from statelog.integrations.langgraph.steps import NewMessages
from statelog.integrations.recording import RecordedRun
from statelog_schemas.record.cause import Usage

# How far back a tool's result looks for its call.
CALL_DISTANCE_MAX = 200
NO_RESULT = "This call has no result, because the agent was stopped or rolled back."


def model_of(message: Any) -> str:
    about = message.response_metadata
    return str(about.get("model_name") or about.get("model") or about.get("model_id") or "")


def usage_of(message: Any, provider: object = "") -> Usage | None:
    if not (used := getattr(message, "usage_metadata", None)):
        return None
    details = used.get("input_token_details") or {}
    return Usage.reported(
        message.response_metadata.get("model_provider") or provider,
        input_tokens=used.get("input_tokens"),
        output_tokens=used.get("output_tokens"),
        cache_read_tokens=details.get("cache_read") or None,
        cache_write_tokens=details.get("cache_creation") or None,
        # LangChain sets this to 0 for an answer from its cache.
        cost_usd=used.get("total_cost"),
    )


def is_from_langchain(message: Any) -> bool:
    """Whether one of LangChain's models has made it, as opposed to the user's own code."""
    return "model_provider" in message.response_metadata or str(message.id).startswith("lc_run-")


def outcome_of(result: Any) -> tuple[Any, str | None]:
    """The output and the error in a tool's message."""
    return (None, str(result.text) or "error") if result.status == "error" else (result.content, None)


def missing_results(messages: list[Any], news: list[Any]) -> list[ToolMessage]:
    """An error for each call in a model's last message that has no result. A provider would refuse those.

    `news` are about to be added, in any form that a graph takes as input, and may bring results.
    """
    fields = (each if isinstance(each, dict) else getattr(each, "__dict__", {}) for each in news)
    answered = {each.get("tool_call_id") for each in fields}
    for message in reversed(messages):
        if getattr(message, "type", "") != "tool":
            asked = getattr(message, "tool_calls", ())
            return [
                ToolMessage(NO_RESULT, tool_call_id=call["id"], name=call["name"], status="error")
                for call in asked
                if call["id"] and call["id"] not in answered
            ]
        answered.add(message.tool_call_id)
    return []


class CallsInMessages:
    """Logs each call once for a graph and all its subgraphs, which pass messages back and forth."""

    def __init__(self) -> None:
        # The messages that have been accounted for, by id or else by identity.
        self._counted: dict[str | int, Any] = {}
        # By call id, how many results are on their way from tools whose end has been logged. A call
        # whose id is not known goes by its name.
        self.ended: Counter[str] = Counter()

    def pass_over(self, messages: Iterable[Any]) -> None:
        self._counted |= {each.id or id(each): each for each in messages}

    def id_of_request(self, name: str, arguments: Any) -> str:
        """The id of a model's recent request for this very call, or ""."""
        recent = islice(reversed([*self._counted.values()]), CALL_DISTANCE_MAX)
        asked = (call for each in recent for call in getattr(each, "tool_calls", ()))
        same = (call["id"] for call in asked if (call["name"], call["args"]) == (name, arguments))
        return next((each for each in same if each and not self.ended[each]), "")

    def note_input(self, run: RecordedRun, news: list[NewMessages]) -> bool:
        """Other messages in an input are the past. Returns whether a person has said something."""
        said = [each for new, _ in news for each in new if each.type == "human"]
        if said:
            run.note("user_input", given=str(said[-1].text))
        return bool(said)

    def note(
        self,
        run: RecordedRun,
        news: list[NewMessages],
        *,
        asks: str,
        is_call: Callable[[Any], bool] = lambda _: True,
    ) -> None:
        """`asks` says what a model's request for a tool is: the call's "begun", an "echo", or nothing.

        `is_call` says whether a model's message stands for a call that has yet to be logged.
        """
        for new, among in news:
            new = [each for each in new if self._counted.keys().isdisjoint((each.id, id(each)))]
            self.pass_over(new)
            answered = Counter(each.tool_call_id for each in new if each.type == "tool")
            for result in (each for each in new if each.type == "tool"):
                self._note_result(run, result, among)
            for message in (each for each in new if each.type == "ai"):
                for call in getattr(message, "tool_calls", ()):
                    if answered[call["id"]]:
                        answered[call["id"]] -= 1
                    elif asks:
                        mention = run.announce if asks == "begun" else run.echo
                        mention("tool_call", call["name"], call["id"] or "", call["args"])
                if is_call(message):
                    said = message.content or None
                    run.note(
                        "llm_call", model_of(message), message.id or "", None, said, None, usage_of(message)
                    )
            if asks and new and new[-1].type == "human":
                run.echo("user_input")

    def _note_result(self, run: RecordedRun, result: Any, among: list[Any]) -> None:
        call_id = result.tool_call_id
        if known := next((each for each in (call_id, result.name) if self.ended[each]), None):
            self.ended[known] -= 1
            return
        waiting = [each for each in run.open_calls("tool_call") if each.id == call_id]
        if call := next((each for each in waiting if result.name in (None, each.name)), None):
            run.end(call, *outcome_of(result))
            return
        recent = reversed(among[-CALL_DISTANCE_MAX:])
        asked = (call for each in recent for call in getattr(each, "tool_calls", ()) if call["id"] == call_id)
        request = next(asked, None) or {"name": result.name or "", "args": None}
        run.note("tool_call", request["name"], call_id, request["args"], *outcome_of(result))
