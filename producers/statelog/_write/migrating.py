"""Bringing a state that an earlier program logged in line with this program's schema and secrets."""

from statelog._write.writer import Writer
from statelog.errors import InvalidState
from statelog_schemas.record.masking import masker_for
from statelog_schemas.state import values
from statelog_schemas.state.jsontext import Json


def migrated(writer: Writer, state: Json, first: int, last: int) -> Json:
    """A logged state of schema version `first`, after the migrations up to `last`."""
    if first > last:
        raise InvalidState(
            f"Agent {writer.agent_id!r} has schema version {first}, and this program knows only up to {last}."
        )
    for number in range(first, last):
        if (migration := writer.options.migrations.get(number)) is None:
            raise InvalidState(
                f"Agent {writer.agent_id!r} needs a migration from schema version {number}: "
                f"pass migrations={{{number}: function}}."
            )
        old = values.decode(state)
        new = migration(old)
        state = values.encode(old if new is None else new, state)
    return state


def bring_up_to_date(writer: Writer, is_masked: bool = False) -> None:
    """For an agent that was just resumed. Logs a record if anything has to change.

    `is_masked` says that this program has logged the state itself, so that it need not be searched again.
    """
    stored, wanted = writer.head.base.schema_version, writer.options.schema_version
    wanted = stored if wanted is None else wanted
    live = migrated(writer, writer.live, stored, wanted)
    if writer.options.state_type is not None:
        writer.shown(live)
    # What was logged before it was marked secret must not be repeated by later anchors.
    # A new masker remembers no values, so a quotation that is in the log already stays as it is.
    masked = live if is_masked else masker_for(writer.secrets).state(live)
    if wanted != stored or masked is not live:
        intent = f"schema_{stored}_to_{wanted}" if wanted != stored else "masked_secrets"
        writer.commit(live, "migrate", intent, schema_version=wanted, secret_search="state")
