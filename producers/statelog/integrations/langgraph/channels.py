"""A checkpoint's channels as graph.get_state() shows them. All use of LangGraph's private parts is here.

A checkpoint alone is not enough: it lacks the value of a DeltaChannel, and a reducer's empty start.
Both need the graph's channels, which LangGraph never passes to a checkpointer. So they are taken from
the caller of get_tuple(), with which every run and every update begins.
"""

import asyncio
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack
from types import FrameType
from typing import Any

from langgraph.channels import BaseChannel, BinaryOperatorAggregate, DeltaChannel, LastValue
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint
from langgraph.errors import EmptyChannelError

Specs = Mapping[str, BaseChannel[Any, Any, Any]]

SENDS = "__pregel_tasks"
_TRIGGERS = ("branch:to:", "__start__", SENDS)
_CALLERS_MAX = 6
_ENTERING = ("__enter__", "__aenter__")
# The event loop keeps no task alive.
_unwinding: set[asyncio.Task[Any]] = set()


def is_users(channel: str) -> bool:
    return channel == "__root__" or not channel.startswith(("__", "branch:", "join:", "start:"))


def _langgraph_callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(3)
    for _ in range(_CALLERS_MAX):
        if frame is None:
            break
        if frame.f_globals.get("__name__", "").startswith("langgraph.pregel"):
            yield frame
        frame = frame.f_back


def specs_of_caller() -> Specs | None:
    for frame in _langgraph_callers():
        owner = frame.f_locals.get("self")
        if specs := getattr(owner, "specs", None) or getattr(owner, "channels", None):
            return {
                name: spec for name, spec in specs.items() if isinstance(spec, BaseChannel) and is_users(name)
            }
    return None


def beginning_run() -> Any:
    """LangGraph's loop, if the caller is one that loads its first checkpoint and has no at_end() yet."""
    loops = (each.f_locals["self"] for each in _langgraph_callers() if each.f_code.co_name in _ENTERING)
    return next((loop for loop in loops if hasattr(loop, "stack") and "_first" not in vars(loop)), None)


def at_end(loop: Any, end: Callable[[], object]) -> None:
    """Call `end` once, when the run is over and its last checkpoint is saved, however it ends."""
    once, first = weakref.finalize(loop, end), loop._first

    def first_or_end(**arguments: Any) -> Any:
        # A loop that refuses its input never unwinds its stack.
        try:
            return first(**arguments)
        except BaseException:
            once()
            raise

    loop._first = first_or_end
    if isinstance(loop.stack, AsyncExitStack):
        loop.stack.push_async_callback(asyncio.to_thread, once)
        _unwind_despite_cancellation(loop.stack)
    else:
        loop.stack.callback(once)


def _unwind_despite_cancellation(stack: Any) -> None:
    """LangGraph unwinds in a new task, which anyio's repeated cancellation ends before it begins."""
    unwind = stack.__aexit__

    def begin(*error: Any) -> Any:
        _unwinding.add(task := asyncio.create_task(unwind(*error)))
        task.add_done_callback(_unwinding.discard)
        return asyncio.wait_for(asyncio.shield(task), None)

    stack.__aexit__ = begin


def stored_apart(specs: Specs | None) -> Specs:
    """The channels whose values the checkpointer keeps outside the checkpoint."""
    return {
        name: spec
        for name, spec in (specs or {}).items()
        if isinstance(spec, DeltaChannel) or hasattr(spec, "after_put")
    }


def read_apart(specs: Specs, saver: BaseCheckpointSaver[Any], config: Any) -> Specs:
    from langgraph.pregel._checkpoint import channels_from_checkpoint

    saved = saver.get_tuple(config) if specs else None
    return channels_from_checkpoint(specs, saved.checkpoint, saver=saver, config=config)[0] if saved else {}


async def aread_apart(specs: Specs, saver: BaseCheckpointSaver[Any], config: Any) -> Specs:
    from langgraph.pregel._checkpoint import achannels_from_checkpoint

    saved = await saver.aget_tuple(config) if specs else None
    if saved is None:
        return {}
    return (await achannels_from_checkpoint(specs, saved.checkpoint, saver=saver, config=config))[0]


def values_of(checkpoint: Checkpoint, specs: Specs | None, apart: Specs) -> dict[str, Any]:
    stored = checkpoint["channel_values"]
    if specs is None:
        return {name: value for name, value in stored.items() if is_users(name)}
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
