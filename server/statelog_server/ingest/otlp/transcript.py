"""An agent's state as spans show it: its messages, its system prompt, and what it waits for."""

from typing import NamedTuple

from statelog_schemas.limits import MIB
from statelog_schemas.state import jsontext
from statelog_schemas.state.jsontext import Json
from statelog_server.ingest.otlp.messages import Message

# Past either limit, the oldest messages leave the state until half of it is free. The history keeps them.
MESSAGES_MAX = 2000
MESSAGES_BYTES_MAX = 4 * MIB


class PromptNews(NamedTuple):
    """The messages of a prompt that the state lacks: those up to the model's last answer, and the rest."""

    history: list[Message]
    latest: list[Message]


class Transcript:
    """Each edit also goes into the patch that take_patch() gives."""

    def __init__(self, logged: Json = None) -> None:
        state = logged if type(logged) is dict else {}
        self._patch: list[dict[str, Json]] = []
        self._members = {name: state[name] for name in ("system", "waiting") if name in state}
        self.messages: list[Message] = []
        if type(state.get("messages")) is list:
            self.messages = [each if type(each) is dict else {} for each in state["messages"]]
        else:
            self._patch.append({"op": "add", "path": "/messages", "value": []})
        self._bytes = sum(map(jsontext.size, self.messages))

    def take_patch(self) -> list[dict[str, Json]]:
        patch, self._patch = self._patch, []
        return patch

    def get(self, name: str) -> Json:
        return self._members.get(name)

    def set(self, name: str, value: Json) -> None:
        """None removes the member."""
        if value is None and name in self._members:
            del self._members[name]
            self._patch.append({"op": "remove", "path": f"/{name}"})
        elif value is not None and value != self._members.get(name):
            self._members[name] = value
            self._patch.append({"op": "add", "path": f"/{name}", "value": value})

    def add(self, messages: list[Message]) -> None:
        self.messages += messages
        self._bytes += sum(map(jsontext.size, messages))
        self._patch += [{"op": "add", "path": "/messages/-", "value": each} for each in messages]
        if len(self.messages) > MESSAGES_MAX or self._bytes > MESSAGES_BYTES_MAX:
            dropped = 0
            while len(self.messages) - dropped > MESSAGES_MAX // 2 or self._bytes > MESSAGES_BYTES_MAX // 2:
                self._bytes -= jsontext.size(self.messages[dropped])
                dropped += 1
            del self.messages[:dropped]
            self._patch += [{"op": "remove", "path": "/messages/0"}] * dropped

    def news_in(self, prompt: list[Message]) -> PromptNews:
        """A prompt may repeat the whole conversation, a part of it, or none."""
        own = [_identity(each) for each in self.messages]
        given = [_identity(each) for each in prompt]
        answers = {identity: at for at, identity in enumerate(own) if identity[0] == "assistant"}
        # What follows the last answer that both have is compared. Without one, what follows ours is.
        shared = next((at for at in reversed(range(len(given))) if given[at] in answers), -1)
        ours = set(own[(answers[given[shared]] if shared >= 0 else max(answers.values(), default=-1)) + 1 :])
        last = max((at for at, identity in enumerate(given) if identity[0] == "assistant"), default=-1)
        lacking = [at for at in range(shared + 1, len(given)) if given[at] not in ours]
        return PromptNews(
            [prompt[at] for at in lacking if at <= last], [prompt[at] for at in lacking if at > last]
        )

    def has(self, message: Message) -> bool:
        return _identity(message) in map(_identity, self.messages)

    def request_for(self, name: str, call_id: str, arguments: Json) -> dict[str, Json] | None:
        """The model's latest request that a tool's span fits, and that has no result yet."""
        answered = []
        for message in reversed(self.messages):
            if message.get("role") == "tool":
                answered.append(message.get("tool_call_id"))
            fitting = [
                each
                for each in _requests(message)
                if each.get("name") == name
                and (
                    each.get("id") == call_id if call_id else not each.get("id") or each["id"] not in answered
                )
            ]
            if fitting:
                # LangChain gives a tool's only argument by itself.
                exact = (each for each in fitting if arguments in _spellings(each.get("arguments")))
                return next(exact, fitting[0])
        return None

    def has_result(self, call_id: str) -> bool:
        for message in reversed(self.messages):
            if message.get("role") == "tool" and message.get("tool_call_id") == call_id:
                return True
            if any(each.get("id") == call_id for each in _requests(message)):
                break
        return False


def _requests(message: Message) -> list[dict[str, Json]]:
    calls = message.get("tool_calls")
    return [each for each in calls if type(each) is dict] if type(calls) is list else []


def _spellings(arguments: Json) -> list[Json]:
    return (
        [arguments, *arguments.values()] if type(arguments) is dict and len(arguments) == 1 else [arguments]
    )


def _identity(message: Message) -> tuple[str, ...]:
    """Equal for two mentions of one message. Arguments and results are spelled in too many ways to count."""
    role, content = str(message.get("role")), message.get("content")
    if role == "tool":
        return role, str(message.get("tool_call_id") or "")
    calls = (f"{each.get('id')} {each.get('name')}" for each in _requests(message))
    return role, content if type(content) is str else "", *calls
