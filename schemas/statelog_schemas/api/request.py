"""How a route is described.

    @dataclass(kw_only=True)
    class GetAgent(ApiRequest[AgentDetails]):
        route = "GET /v1/agent"
        agent: Annotated[str, Spec("The agent's id.")]

The client sends an instance and gets an AgentDetails. The server's handler is given an instance, and
returns one.
"""

from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar, get_args, get_origin

AnswerT = TypeVar("AnswerT")

JSON_MEDIA_TYPE = "application/json"


class Spec:
    """What a field means and may hold. `settings` are those of pydantic's Field, such as `le` or `alias`."""

    def __init__(self, description: str | None = None, **settings: Any) -> None:
        self.settings = settings | ({"description": description} if description else {})


@dataclass(kw_only=True)
class ApiRequest(Generic[AnswerT]):
    """The answer is JSON of the given type. Or it is `bytes` in one of `media_types`, or None for nothing.

    An answer that is a dataclass needs the class method `from_json`.
    """

    # The method and the path.
    route: ClassVar[str]
    # Where the fields travel: in the query, as a JSON object, or the one field `body` as it is.
    sent_as: ClassVar[Literal["query", "json", "bytes"]] = "query"
    # Whether a JSON object with a member that is not a field is refused.
    refuses_unknown_fields: ClassVar[bool] = False
    media_types: ClassVar[tuple[str, ...]] = (JSON_MEDIA_TYPE,)

    def sent_fields(self) -> dict[str, Any]:
        """The fields that differ from their defaults, by the names that they travel under."""
        hints = field_types(type(self))
        return {
            settings_of(hints[field.name]).get("alias", field.name): value
            for field in fields(self)
            if (value := getattr(self, field.name)) is not field.default
        }


def answer_type(kind: type) -> Any:
    bases = (base for each in kind.__mro__ for base in vars(each).get("__orig_bases__", ()))
    return next(get_args(base)[0] for base in bases if get_args(base))


def field_types(kind: type) -> dict[str, Any]:
    return {field.name: field.type for field in fields(kind)}


def settings_of(hint: Any) -> dict[str, Any]:
    """The settings of all the Specs on a field's type. A later one wins."""
    specs = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
    return {name: value for spec in specs for name, value in spec.settings.items()}


def given(**values: Any) -> dict[str, Any]:
    """Those that are not None, so that the others keep a request's defaults."""
    return {name: value for name, value in values.items() if value is not None}
