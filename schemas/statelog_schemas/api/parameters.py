"""Fields that many requests have."""

from typing import Annotated

from statelog_schemas.api.request import Spec
from statelog_schemas.limits import VERSION_MAX

AgentId = Annotated[str, Spec("The agent's id.")]
AgentType = Annotated[str | None, Spec(alias="type")]
Pointer = Annotated[str, Spec("A JSON Pointer, such as /risk. Empty for the whole state.")]
Version = Annotated[int, Spec(ge=0, le=VERSION_MAX)]
OptionalVersion = Annotated[int | None, Spec(ge=0, le=VERSION_MAX)]
TimeText = Annotated[str | None, Spec('ISO 8601, "now", or as in "10m ago". Inclusive.')]
TagPairs = Annotated[list[str] | None, Spec("NAME=VALUE. Repeatable.")]
Limit = Annotated[int, Spec(ge=1, le=10_000)]
Offset = Annotated[int, Spec(ge=0, le=100_000_000)]
