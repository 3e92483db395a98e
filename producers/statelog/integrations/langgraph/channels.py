"""A checkpoint's channels as graph.get_state() shows them, for LoggedSaver.

A checkpoint alone is not enough: it lacks the value of a DeltaChannel, and a reducer's empty start.
Both need the graph's channels, which LangGraph never passes to a checkpointer. So they are taken from
whichever part of LangGraph calls the checkpointer.
"""

import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from langgraph.channels import BaseChannel, BinaryOperatorAggregate, LastValue
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint
from langgraph.errors import EmptyChannelError

Specs = Mapping[str, BaseChannel[Any, Any, Any]]

SENDS = "__pregel_tasks"
_TRIGGERS = ("branch:to:", "__start__", SENDS)
_CALLERS_MAX = 10
# The state has this for a channel whose value could not be had.
NOT_LOGGED = "<not logged>"


def is_users(channel: str) -> bool:
    return channel == "__root__" or not channel.startswith(("__", "branch:", "join:", "start:"))


def langgraph_callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_CALLERS_MAX):
        if frame is None:
            break
        if frame.f_globals.get("__name__", "").startswith("langgraph.pregel"):
            yield frame
        frame = frame.f_back


def specs_of_caller() -> Specs | None:
    for frame in langgraph_callers():
        owner = frame.f_locals.get("self")
        if specs := getattr(owner, "specs", None) or getattr(owner, "channels", None):
            return users_specs(specs)
    return None


def users_specs(specs: Mapping[str, Any]) -> Specs:
    return {name: spec for name, spec in specs.items() if isinstance(spec, BaseChannel) and is_users(name)}


def stored_apart(specs: Specs | None) -> Specs:
    """The channels whose values the checkpointer keeps outside the checkpoint."""
    return {
        name: spec
        for name, spec in (specs or {}).items()
        if hasattr(spec, "replay_writes") or hasattr(spec, "after_put")
    }


def read_apart(specs: Specs, saver: BaseCheckpointSaver[Any], config: Any) -> Specs:
    from langgraph.pregel._checkpoint import channels_from_checkpoint

    saved = saver.get_tuple(config) if specs else None
    return channels_from_checkpoint(specs, saved.checkpoint, saver=saver, config=config)[0] if saved else {}


async def aread_apart(specs: Specs, saver: BaseCheckpointSaver[Any], config: Any) -> Specs:
    saved = await saver.aget_tuple(config) if specs else None
    if saved is None:
        return {}
    # LangGraph 1.0 has no such function, and no such channel.
    from langgraph.pregel._checkpoint import achannels_from_checkpoint

    return (await achannels_from_checkpoint(specs, saved.checkpoint, saver=saver, config=config))[0]


def copies_apart(channels: Specs) -> dict[str, Any]:
    """Those channels of a running graph as they are now, which spares reading them back."""
    return {name: each.copy() for name, each in stored_apart(channels).items() if is_users(name)}


def lacking(checkpoint: Checkpoint, metadata: Any) -> list[str]:
    """The channels that are stored apart, as far as that shows without the graph."""
    apart = metadata.get("counters_since_delta_snapshot") or ()
    return [name for name in apart if name in checkpoint["channel_versions"]]


def values_of(checkpoint: Checkpoint, specs: Specs | None, apart: Specs) -> dict[str, Any]:
    stored = checkpoint["channel_values"]
    if specs is None:
        # A DeltaChannel's snapshot is wrapped.
        return {
            name: value.value if type(value).__name__ == "_DeltaSnapshot" else value
            for name, value in stored.items()
            if is_users(name)
        }
    found = {}
    for name, spec in specs.items():
        if (
            name in stored
            and type(spec) in (LastValue, BinaryOperatorAggregate)
            and type(stored[name]) is list
        ):
            found[name] = stored[name]
            continue
        channel = apart.get(name) or (spec.from_checkpoint(stored[name]) if name in stored else spec)
        try:
            found[name] = channel.get()
        except EmptyChannelError:
            continue
    return found


def has_next(checkpoint: Checkpoint) -> bool:
    """False if the run surely stops here. A join that waits for its last node has that one's trigger."""
    stored = checkpoint["channel_values"]
    waiting = (name for name in checkpoint.get("updated_channels") or () if name.startswith("join:"))
    return any(waiting) or any(name.startswith(_TRIGGERS) and stored[name] != [] for name in stored)
