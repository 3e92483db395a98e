"""Spans arriving over OTLP/HTTP. Its specification gives the names."""

from dataclasses import dataclass
from typing import NotRequired

from typing_extensions import TypedDict

from statelog_schemas.api.request import JSON_MEDIA_TYPE, ApiRequest

TRACES_PATH = "/v1/traces"
PROTOBUF_MEDIA_TYPE = "application/x-protobuf"


class PartialSuccess(TypedDict):
    # A whole number, which OTLP's JSON writes as a string.
    rejectedSpans: str
    errorMessage: str


class TracesAnswer(TypedDict):
    partialSuccess: NotRequired[PartialSuccess]


@dataclass(kw_only=True)
class PostTraces(ApiRequest[TracesAnswer]):
    route = f"POST {TRACES_PATH}"
    sent_as = "bytes"
    # The request may be in either, and is answered in the same.
    media_types = body_types = (JSON_MEDIA_TYPE, PROTOBUF_MEDIA_TYPE)
    body: bytes
