"""Making, listing, rotating and revoking tokens, and telling callers who they are."""

from statelog_schemas.api import tokens as api
from statelog_schemas.errors import InvalidInput
from statelog_schemas.teams import Team
from statelog_schemas.times import format_us, now_us, parse_duration
from statelog_server.api import lanes
from statelog_server.api.context import CallerDep, SelfLimitedServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import ADMIN, RESUME
from statelog_server.auth.doorkeeper import NOW_CLOSED, Doorkeeper
from statelog_server.auth.grants import Grant, end_of, expiring

routes = Routes("tokens")


@routes.add(ADMIN, reads_store=False)
def create_token(request: api.PostToken, caller: CallerDep, services: SelfLimitedServicesDep) -> api.NewToken:
    """Make a token, whose secret is in this answer alone. Or give a person or a group a role."""
    door, tags = services.door, [tag.partition("=") for tag in request.tags]
    if not all(name and value for name, _, value in tags):
        raise InvalidInput("Each tag is written NAME=VALUE, and neither may be empty.")
    team = Team.of(request.types, [(name, value) for name, _, value in tags])
    ends_us, was_open = end_of(request.expires, now_us()), door.is_open
    made = door.book.create(caller, request.name, request.role, team, ends_us, closes=not was_open)
    return _new_token(door, *made, was_open)


@routes.add(ADMIN, reads_store=False)
def rotate_token(
    request: api.PostTokenRotation, caller: CallerDep, services: SelfLimitedServicesDep
) -> api.NewToken:
    """Give a token a new secret. The old one works until the grace is over."""
    door, was_open = services.door, services.door.is_open
    ends_us = None if request.expires is None else end_of(request.expires, now_us())
    made = door.book.rotate(caller, request.name, parse_duration(request.grace), ends_us, closes=not was_open)
    return _new_token(door, *made, was_open)


@routes.add(ADMIN, reads_store=False)
def revoke_token(
    request: api.PostTokenRevocation, caller: CallerDep, services: SelfLimitedServicesDep
) -> api.TokensAnswer:
    """End every secret of a token, or every role of a person or a group."""
    ended = services.door.book.revoke(caller, request.name)
    return {"tokens": [grant.shown(now_us()) for grant in ended], "notes": services.door.notes()}


@routes.add(ADMIN, lanes.LOOKUPS, reads_store=False)
def get_tokens(
    request: api.GetTokens, caller: CallerDep, services: SelfLimitedServicesDep
) -> api.TokensAnswer:
    """The tokens, people and groups whose teams lie within the caller's, oldest first."""
    seen, now = services.door.book.seen_by(caller), now_us()
    shown = [grant.shown(now) for grant in seen if request.ended or grant.is_active(now)]
    warnings = [f"{grant.name} expires within a week." for grant in expiring(seen, now)]
    return {"tokens": shown, "notes": [*services.door.notes(), *warnings]}


@routes.add(RESUME, lanes.HEALTH)
async def whoami(
    request: api.GetWhoami, caller: CallerDep, services: SelfLimitedServicesDep
) -> api.WhoamiAnswer:
    """The caller's name, roles and team."""
    return {
        "name": caller.name,
        "roles": sorted(caller.roles),
        "types": list(caller.team.types),
        "tags": {name: list(values) for name, values in caller.team.tags},
        "expires": None if caller.ends_us is None else format_us(caller.ends_us),
        "open": services.door.is_open,
    }


def _new_token(door: Doorkeeper, grant: Grant, secret: str | None, was_open: bool) -> api.NewToken:
    door.note_closing()
    notes = [NOW_CLOSED] if was_open and not door.is_open else door.notes()
    return {**grant.shown(now_us()), "token": secret, "notes": [*notes, *_doubts(grant.team)]}


def _doubts(team: Team) -> list[str]:
    """A limit that was meant as a list or a pattern fits no agent."""
    limits = [*team.types, *(value for _, values in team.tags for value in values)]
    return [
        f"{each!r} is one value, and is compared exactly. For several, repeat --type or --tag."
        for each in limits
        if "," in each or "*" in each
    ]
