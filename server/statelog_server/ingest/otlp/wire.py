"""An ExportTraceServiceRequest, in protobuf or JSON, as spans with plain values."""

import base64
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from statelog_schemas.errors import InvalidInput, LimitExceeded
from statelog_schemas.limits import MESSAGE_BYTES_MAX, TIME_US_MAX
from statelog_schemas.state import jsontext
from statelog_schemas.state.jsontext import Json

# A value of two bytes can take a hundred once it is parsed, so a limit on bytes is not enough.
VALUES_MAX = 2_000_000
VALUE_DEPTH_MAX = 32

Attributes = dict[str, Json]

_PARENT_IS_REMOTE = 0x200
_CLIENT_KIND, _ERROR_CODE = 3, 2
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_HEX = re.compile("[0-9a-fA-F]*")
_TOO_MANY = f"The request holds more than {VALUES_MAX:,} values. Send smaller batches."


@dataclass(kw_only=True, slots=True)
class WireSpan:
    """Ids are in lower-case hexadecimal, and empty if they are missing or invalid."""

    trace_id: str
    span_id: str
    parent_id: str
    has_remote_parent: bool
    name: str
    is_client: bool
    start_us: int
    end_us: int
    failed: bool
    status_message: str
    attributes: Attributes
    events: list[tuple[str, Attributes]]
    resource: Attributes
    scope: str

    def problem(self) -> str:
        """Why the span cannot be used, or ""."""
        if not self.trace_id:
            return "has no trace id of 16 bytes"
        if not self.span_id:
            return "has no span id of 8 bytes"
        if not (0 < self.start_us <= TIME_US_MAX and 0 <= self.end_us <= TIME_US_MAX):
            return "has no times in nanoseconds between the years 1970 and 2261"
        return ""


def unpacked(body: bytes) -> bytes:
    """From gzip, or from zlib's format, which HTTP calls deflate."""
    try:
        if body.startswith(b"\x1f\x8b"):
            content = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MESSAGE_BYTES_MAX + 1)
        else:
            content = (stream := zlib.decompressobj()).decompress(body, MESSAGE_BYTES_MAX + 1)
            if not (stream.eof or stream.unconsumed_tail):
                raise EOFError("it ends too soon")
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"The body cannot be unpacked as its Content-Encoding says: {error}") from None
    if len(content) > MESSAGE_BYTES_MAX:
        raise LimitExceeded(f"Unpacked, the request's body is over the limit of {MESSAGE_BYTES_MAX:,} bytes.")
    return content


def protobuf_spans(body: bytes) -> Iterator[WireSpan]:
    # Only those who read OTLP pay for these imports.
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    try:
        if len(body) > VALUES_MAX // 2:
            _count_fields(body, 0, len(body), ExportTraceServiceRequest.DESCRIPTOR, VALUES_MAX)
        request = ExportTraceServiceRequest.FromString(body)
    except (DecodeError, IndexError, RecursionError):
        raise InvalidInput("This is not an OTLP request for traces in protobuf.") from None
    for batch in request.resource_spans:
        resource = _protobuf_attributes(batch.resource.attributes)
        for group in batch.scope_spans:
            scope = group.scope.name
            for span in group.spans:
                yield WireSpan(
                    trace_id=_hexadecimal(span.trace_id, 16),
                    span_id=_hexadecimal(span.span_id, 8),
                    parent_id=_hexadecimal(span.parent_span_id, 8),
                    has_remote_parent=bool(span.flags & _PARENT_IS_REMOTE),
                    name=span.name,
                    is_client=span.kind == _CLIENT_KIND,
                    start_us=span.start_time_unix_nano // 1000,
                    end_us=span.end_time_unix_nano // 1000,
                    failed=span.status.code == _ERROR_CODE,
                    status_message=span.status.message,
                    attributes=_protobuf_attributes(span.attributes),
                    events=[(each.name, _protobuf_attributes(each.attributes)) for each in span.events],
                    resource=resource,
                    scope=scope,
                )


def _count_fields(body: bytes, at: int, end: int, descriptor: Any, allowed: int) -> int:
    """Step through a message without building it, and return how many more fields are allowed."""
    fields = descriptor.fields_by_number
    while at < end:
        if (allowed := allowed - 1) < 0:
            raise LimitExceeded(_TOO_MANY)
        tag, at = _varint(body, at)
        if tag & 7 == 2:
            length, at = _varint(body, at)
            if (known := fields.get(tag >> 3)) is not None and known.message_type is not None:
                allowed = _count_fields(body, at, at + length, known.message_type, allowed)
            at += length
        elif tag & 7 == 0:
            at = _varint(body, at)[1]
        else:
            at += {1: 8, 5: 4}.get(tag & 7, 0)
    return allowed


def _varint(body: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte, at = body[at], at + 1
        number |= (byte & 127) << shift
        if byte < 128:
            return number, at
    raise IndexError


def _protobuf_attributes(pairs: Any, depth: int = 0) -> Attributes:
    return {pair.key: _protobuf_value(pair.value, depth) for pair in pairs}


def _protobuf_value(value: Any, depth: int) -> Json:
    match value.WhichOneof("value"):
        case "string_value" | "int_value" | "bool_value" as name:
            return getattr(value, name)
        case "double_value":
            return value.double_value if math.isfinite(value.double_value) else None
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
        case "array_value" if depth < VALUE_DEPTH_MAX:
            return [_protobuf_value(each, depth + 1) for each in value.array_value.values]
        case "kvlist_value" if depth < VALUE_DEPTH_MAX:
            return _protobuf_attributes(value.kvlist_value.values, depth + 1)
    return None


def json_document(body: bytes) -> Json:
    def values_in(text: bytes) -> int:
        return text.count(b",") + text.count(b"[") + text.count(b"{")

    if values_in(body) > VALUES_MAX:
        bare, strings = _JSON_STRING.subn(b"", body, count=2 * VALUES_MAX)
        if strings == 2 * VALUES_MAX or values_in(bare) > VALUES_MAX:
            raise LimitExceeded(_TOO_MANY)
    try:
        return jsontext.loads(body)
    except InvalidInput:
        # The standard library also takes a byte order mark, and a string that was cut inside an emoji.
        with suppress(ValueError, RecursionError):
            return json.loads(body)
        raise


def json_spans(document: Json) -> Iterator[WireSpan]:
    """Beside OTLP's own JSON, this takes protobuf's: ids in base64, enums by name, names in snake case."""
    if type(document) is not dict:
        raise InvalidInput('An OTLP request for traces is a JSON object with "resourceSpans".')
    for batch in _objects(document, "resourceSpans"):
        resource = _json_attributes(_object(batch, "resource"))
        for group in _objects(batch, "scopeSpans") or _objects(batch, "instrumentationLibrarySpans"):
            scope = _text(_object(group, "scope").get("name"))
            for span in _objects(group, "spans"):
                status = _object(span, "status")
                yield WireSpan(
                    trace_id=_json_id(_member(span, "traceId"), 16),
                    span_id=_json_id(_member(span, "spanId"), 8),
                    parent_id=_json_id(_member(span, "parentSpanId"), 8),
                    has_remote_parent=bool((_integer(span.get("flags")) or 0) & _PARENT_IS_REMOTE),
                    name=_text(span.get("name")),
                    is_client=span.get("kind") in (_CLIENT_KIND, "SPAN_KIND_CLIENT"),
                    start_us=(_integer(_member(span, "startTimeUnixNano")) or 0) // 1000,
                    end_us=(_integer(_member(span, "endTimeUnixNano")) or 0) // 1000,
                    failed=status.get("code") in (_ERROR_CODE, "STATUS_CODE_ERROR"),
                    status_message=_text(status.get("message")),
                    attributes=_json_attributes(span),
                    events=[
                        (_text(each.get("name")), _json_attributes(each)) for each in _objects(span, "events")
                    ],
                    resource=resource,
                    scope=scope,
                )


_SNAKE_CASE: dict[str, str] = {}


def _member(holder: dict[str, Json], name: str) -> Json:
    if name not in _SNAKE_CASE:
        _SNAKE_CASE[name] = re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)
    return holder[name] if name in holder else holder.get(_SNAKE_CASE[name])


def _object(holder: dict[str, Json], name: str) -> dict[str, Json]:
    if (found := _member(holder, name)) is not None and type(found) is not dict:
        raise InvalidInput(f'In OTLP, "{name}" is an object.')
    return found or {}


def _objects(holder: dict[str, Json], name: str) -> list[dict[str, Json]]:
    if (found := _member(holder, name)) is None:
        return []
    if type(found) is not list or not all(type(each) is dict for each in found):
        raise InvalidInput(f'In OTLP, "{name}" is a list of objects.')
    return found


def _json_attributes(holder: dict[str, Json], name: str = "attributes", depth: int = 0) -> Attributes:
    return {
        _text(pair.get("key")): _json_value(_object(pair, "value"), depth) for pair in _objects(holder, name)
    }


def _json_value(value: dict[str, Json], depth: int) -> Json:
    for name in ("stringValue", "bytesValue"):
        if type(found := _member(value, name)) is str:
            return _text(found)
    if (found := _member(value, "intValue")) is not None:
        return _integer(found)
    if type(found := _member(value, "boolValue")) is bool:
        return found
    if type(found := _member(value, "doubleValue")) in (int, float, str):
        with suppress(ValueError, OverflowError):
            return float(found) if math.isfinite(float(found)) else None
    if depth < VALUE_DEPTH_MAX and _member(value, "arrayValue") is not None:
        return [_json_value(each, depth + 1) for each in _objects(_object(value, "arrayValue"), "values")]
    if depth < VALUE_DEPTH_MAX and _member(value, "kvlistValue") is not None:
        return _json_attributes(_object(value, "kvlistValue"), "values", depth + 1)
    return None


def _text(given: Json) -> str:
    if type(given) is not str:
        return ""
    return given if given.isascii() else given.encode(errors="replace").decode()


def _integer(given: Json) -> int | None:
    if type(given) in (int, float) or (type(given) is str and len(given) <= 20):
        with suppress(ValueError, OverflowError):
            return number if -(2**63) <= (number := int(given)) < 2**64 else None
    return None


def _json_id(given: Json, size: int) -> str:
    if type(given) is not str:
        return ""
    if _HEX.fullmatch(given):
        return _hexadecimal(bytes.fromhex(given), size) if len(given) == 2 * size else ""
    with suppress(ValueError):
        return _hexadecimal(base64.b64decode(given, validate=True), size)
    return ""


def _hexadecimal(raw: bytes, size: int) -> str:
    return raw.hex() if len(raw) == size and any(raw) else ""
