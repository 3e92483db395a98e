"""OpenTelemetry's spans, over OTLP/HTTP."""

import json

from fastapi import Response
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from statelog_schemas.api.request import JSON_MEDIA_TYPE
from statelog_schemas.api.traces import PROTOBUF_MEDIA_TYPE, TRACES_PATH, PostTraces, TracesAnswer
from statelog_server.api import lanes
from statelog_server.api.context import CallerDep, ConnectionDep, SelfLimitedServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import WRITE
from statelog_server.ingest.otlp import wire
from statelog_server.ingest.otlp.conventions import read_export
from statelog_server.ingest.otlp.team_traces import is_outside

routes = Routes("writing")

# For each HTTP status, the code that a Status message gives. Any other has that of an invalid argument.
_STATUS_CODES = {401: 16, 403: 7, 405: 12, 413: 8, 503: 14}
_INVALID_ARGUMENT = 3


@routes.add(WRITE, lanes.TRACES, reads_store=False)
def post_traces(
    request: PostTraces, caller: CallerDep, posted: ConnectionDep, services: SelfLimitedServicesDep
) -> TracesAnswer | Response:
    """Take an OTLP request for traces, in protobuf or JSON, and perhaps compressed with gzip.

    The spans are durable once this answers, and sending them again does no harm. Those that follow
    the GenAI conventions or OpenInference are logged as calls and runs. An error is OTLP's Status.
    """
    if (media_type := _media_type(posted.headers)) not in PostTraces.body_types:
        raise HTTPException(415, f"The Content-Type must be {PROTOBUF_MEDIA_TYPE} or {JSON_MEDIA_TYPE}.")
    body = request.body
    if (encoding := posted.headers.get("content-encoding", "").strip().lower()) in ("gzip", "deflate"):
        body = wire.unpacked(body)
    elif encoding not in ("", "identity"):
        raise HTTPException(415, "The Content-Encoding must be gzip or deflate, if there is one.")
    is_json = media_type == JSON_MEDIA_TYPE
    spans, rejected, reason = read_export(
        wire.json_spans(wire.json_document(body)) if is_json else wire.protobuf_spans(body)
    )
    if outside := sum(is_outside(span, caller.team) for span in spans):
        spans, rejected = [span for span in spans if not is_outside(span, caller.team)], rejected + outside
        reason = f"This token may write only agents with {caller.team.spelled()}. {reason}".strip()
    for span in spans:
        span.principal = caller.name
    if spans:
        services.spans.take(spans, caller.team)
    if is_json:
        return (
            {"partialSuccess": {"rejectedSpans": str(rejected), "errorMessage": reason}} if rejected else {}
        )
    partial = ExportTracePartialSuccess(rejected_spans=rejected, error_message=reason) if rejected else None
    answer = ExportTraceServiceResponse(partial_success=partial)
    return Response(answer.SerializeToString(), media_type=PROTOBUF_MEDIA_TYPE)


class OtlpErrors:
    """Turns each error of this route, whichever check raised it, into a Status in the request's encoding."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] != TRACES_PATH:
            await self.app(scope, receive, send)
            return
        start: Message = {}

        async def send_as_status(message: Message) -> None:
            if message.get("status", 0) >= 400:
                start.update(message)
            elif not start:
                await send(message)
            else:
                code = _STATUS_CODES.get(start["status"], _INVALID_ARGUMENT)
                text = json.loads(message["body"])["error"]["message"]
                media_type, body = JSON_MEDIA_TYPE, json.dumps({"code": code, "message": text}).encode()
                if _media_type(Headers(scope=scope)) == PROTOBUF_MEDIA_TYPE:
                    # This has the two fields of a Status, by number and by type, and spares us its package.
                    status = ExportTracePartialSuccess(rejected_spans=code, error_message=text)
                    media_type, body = PROTOBUF_MEDIA_TYPE, status.SerializeToString()
                MutableHeaders(scope=start).update(
                    {"Content-Type": media_type, "Content-Length": str(len(body))}
                )
                await send(start)
                await send({"type": "http.response.body", "body": body})

        await self.app(scope, receive, send_as_status)


def _media_type(headers: Headers) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()
