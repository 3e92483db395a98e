"""Acknowledging alerts, and silencing them."""

from dataclasses import replace

from statelog_history.admin import on_call
from statelog_schemas.api import on_call as api
from statelog_schemas.messages.silences import Silence
from statelog_schemas.times import now_us, parse_duration, parse_time
from statelog_server.api.alerts import choice_of
from statelog_server.api.context import CallerDep, SelfLimitedServicesDep, StoreDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import OPERATE, READ

routes = Routes("on call")


@routes.add(OPERATE)
def acknowledge(
    request: api.PostAcknowledgement, caller: CallerDep, store: StoreDep
) -> api.AcknowledgedAnswer:
    """Say that somebody is dealing with these alerts. Their status and their notifications stay the same."""
    said = caller.author(request.author), request.reason, request.withdraw
    return {"alerts": on_call.acknowledge(store, request.alerts, *said)}


@routes.add(OPERATE)
def acknowledge_matching(
    request: api.PostMatchingAcknowledgement, caller: CallerDep, store: StoreDep
) -> api.AcknowledgedAnswer:
    """Acknowledge every alert that fits and that nobody has acknowledged yet."""
    choice = choice_of(request)
    if request.as_of:
        choice = replace(choice, stored_until_us=parse_time(request.as_of, now_us()))
    said = caller.author(request.author), request.reason, request.withdraw
    return {"alerts": on_call.acknowledge_matching(store, choice, *said)}


@routes.add(OPERATE)
def add_silence(
    request: api.PostSilence, caller: CallerDep, store: StoreDep, services: SelfLimitedServicesDep
) -> api.SilenceJson:
    """Hold back the notifications of the alerts that fit all of `rule`, `agent`, `type` and `tags`.

    The silence of a token that is limited to a team also gets the team's type and tags, or names its agent.
    """
    now = now_us()
    starts_us = parse_time(request.starts, now) if request.starts else now
    silence = Silence(
        id=on_call.new_id(),
        rule=request.rule,
        agent_id=request.agent,
        agent_type=request.type,
        tags=request.tags,
        starts_us=max(now, starts_us),
        ends_us=starts_us + parse_duration(request.duration),
        author=caller.author(request.author),
        reason=request.reason,
    )
    silence = on_call.add_silence(store, silence, now, caller.team)
    services.silencer.refresh()
    return on_call.shown(silence, now)


@routes.add(OPERATE)
def end_silence(
    request: api.PostSilenceEnd, caller: CallerDep, store: StoreDep, services: SelfLimitedServicesDep
) -> api.SilenceJson:
    """End a silence early. The alerts that it held back, and that still fire, are notified now."""
    ended = on_call.end_silence(store, request.id, caller.author(request.author), now := now_us())
    services.silencer.refresh()
    return on_call.shown(ended, now)


@routes.add(READ)
def get_silences(request: api.GetSilences, store: StoreDep) -> api.SilencesAnswer:
    """The silences that are in force or still to come, the latest to end first."""
    now = now_us()
    found = on_call.silences(store, 0 if request.ended else now, request.limit)
    return {"silences": [on_call.shown(each, now) for each in found]}
