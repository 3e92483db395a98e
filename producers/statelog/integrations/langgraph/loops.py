"""LangGraph's loop for one run, as LoggedSaver follows it. This relies on the loop's private parts.

A checkpointer is told neither when a run begins nor how it ends. So the saver looks for the loop among its
callers, and hooks into it. Where that fails it still logs each checkpoint, but no runs.
"""

import asyncio
import concurrent.futures
import weakref
from collections.abc import Callable
from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any, NamedTuple

from langgraph.constants import START
from langgraph.errors import GraphInterrupt, GraphRecursionError

from statelog.integrations.langgraph import channels
from statelog.integrations.langgraph.channels import Specs
from statelog.integrations.recording.run_guard import RunGuard

_MARK = "_statelog_follows"
# What LangGraph calls once it knows a step's tasks, and before it starts them.
_BEFORE_STEP = ("match_cached_writes", "amatch_cached_writes")
# The event loop keeps no task alive.
_unwinding: set[asyncio.Task[Any]] = set()


class Saving(NamedTuple):
    """What a loop knew when it made the checkpoint that is being saved."""

    follower: Any
    apart: Specs


# LangGraph saves in the background, with a copy of the loop's context.
saving: ContextVar[Saving | None] = ContextVar("statelog_saving", default=None)


def unfollowed_caller() -> Any:
    """The loop that calls us, unless it is followed already."""
    loop = _caller()
    return None if loop is None or _MARK in vars(loop) else loop


def input_of_caller() -> Any:
    """What the loop that calls us is about to add to its state. It may be a copy of the run's input."""
    return next(task.input for task in _caller().tasks.values() if task.name == START)


def _caller() -> Any:
    for frame in channels.langgraph_callers():
        if hasattr(loop := frame.f_locals.get("self"), "_put_checkpoint") and hasattr(loop, "stack"):
            return loop
    return None


def follow(loop: Any, follower: Any, end: Callable[[BaseException | None], object]) -> None:
    """Call `end` once, with what ended the run, when its last checkpoint is saved. It may wait."""
    setattr(loop, _MARK, True)
    outcome: list[BaseException | None] = [GeneratorExit()]
    once = weakref.finalize(loop, lambda: end(outcome.pop()))
    first, put_checkpoint, stack = loop._first, loop._put_checkpoint, loop.stack

    def first_or_end(**arguments: Any) -> Any:
        # A loop that refuses its input never unwinds its stack.
        try:
            return first(**arguments)
        except BaseException as error:
            outcome[0] = error
            once()
            raise

    def put_with_context(*arguments: Any, **keywords: Any) -> Any:
        outer = saving.set(Saving(follower, channels.copies_apart(loop.channels)))
        try:
            return put_checkpoint(*arguments, **keywords)
        finally:
            saving.reset(outer)

    def unhook() -> None:
        """The hooks refer to the loop, and would keep its whole state in memory until a collection."""
        for name in ("_first", "_put_checkpoint", *_BEFORE_STEP):
            vars(loop).pop(name, None)
        for name in ("__exit__", "__aexit__"):
            vars(stack).pop(name, None)

    def unwind(*raised: Any) -> Any:
        outcome[0] = _outcome(loop, raised[1])
        try:
            return type(stack).__exit__(stack, *raised)
        except BaseException as error:
            outcome[0] = error
            raise
        finally:
            unhook()
            once()

    async def aunwind(*raised: Any) -> Any:
        outcome[0] = _outcome(loop, raised[1])
        try:
            return await type(stack).__aexit__(stack, *raised)
        except BaseException as error:
            outcome[0] = error
            raise
        finally:
            unhook()
            await asyncio.to_thread(once)

    def begin_aunwind(*raised: Any) -> Any:
        # LangGraph unwinds in a new task, which anyio's repeated cancellation would end before it begins.
        _unwinding.add(task := asyncio.create_task(aunwind(*raised)))
        task.add_done_callback(_unwinding.discard)
        return asyncio.wait_for(asyncio.shield(task), None)

    loop._first, loop._put_checkpoint = first_or_end, put_with_context
    if isinstance(stack, AsyncExitStack):
        stack.__aexit__ = begin_aunwind  # type: ignore[method-assign]
    else:
        stack.__exit__ = unwind


def guard_steps(loop: Any, guard: RunGuard) -> None:
    """For a loop that is followed. The guard runs in the loop itself, where no node can catch a stop."""
    match, amatch = (getattr(loop, name) for name in _BEFORE_STEP)

    def saving_last() -> list[Any]:
        """The last step is logged once it is saved, which should come before the news of a pause."""
        return [] if guard.is_clear else [*filter(None, [getattr(loop, "_put_checkpoint_fut", None)])]

    def guarded() -> Any:
        if futures := saving_last():
            concurrent.futures.wait(futures)
        guard.check()
        return match()

    async def aguarded() -> Any:
        if futures := saving_last():
            await asyncio.wait(futures)
        await guard.acheck()
        return await amatch()

    vars(loop).update(zip(_BEFORE_STEP, (guarded, aguarded), strict=True))


def next_nodes(loop: Any) -> list[str]:
    return [task.name for task in getattr(loop, "tasks", {}).values()]


def _outcome(loop: Any, error: BaseException | None) -> BaseException | None:
    """LangGraph raises these only once it has left the loop."""
    if error is None and loop.status == "out_of_steps":
        return GraphRecursionError(f"Recursion limit of {loop.config['recursion_limit']} reached.")
    if error is None and loop.status == "draining":
        return GeneratorExit()
    if isinstance(error, GraphInterrupt) and not (error.args and error.args[0]):
        return Breakpoint(next_nodes(loop))
    return error


class Breakpoint(GraphInterrupt):
    """An interrupt that asks nothing, before or after a node."""

    def __init__(self, nodes: list[str]) -> None:
        super().__init__()
        self.nodes = nodes
