"""Finding the run of a tool that a node calls in another thread.

LangChain hands a run's config down in a context variable, which a plain thread pool does not pass on. A
guarded tool would run there without a verdict. So once a graph has guarded tools, each job of a
ThreadPoolExecutor takes its submitter's config along, in a variable that only we read.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakSet

from langchain_core.runnables.config import var_child_runnable_config

from statelog.integrations.langgraph.threads import WATCHER
from statelog.integrations.recording.guarded import GuardedTools

logger = logging.getLogger("statelog")

_submitters_config: ContextVar[Any] = ContextVar("statelog_submitters_config", default=None)
_lock = threading.Lock()
# The `guarded=` of each logged graph that has not yet warned of a call which it could not place.
_yet_to_warn: WeakSet[GuardedTools] = WeakSet()


def guard_in_pools(guarded: GuardedTools) -> None:
    if guarded:
        with _lock:
            _yet_to_warn.add(guarded)
            _follow_pools()


def config_around() -> Any:
    """The config of the node or tool that the caller works for. It is empty outside a graph."""
    own = var_child_runnable_config.get() or {}
    return own if _is_watched(own) else _submitters_config.get() or own


def warn_if_astray(tool_name: str) -> None:
    """For a call outside any logged run. One in a thread that a node has started looks like that."""
    if var_child_runnable_config.get() or threading.current_thread() is threading.main_thread():
        return
    with _lock:
        naming = [each for each in _yet_to_warn if tool_name in each]
        _yet_to_warn.difference_update(naming)
    if naming:
        logger.warning(
            "The guarded tool %r was called outside any logged run, and so got no verdict. "
            "If a node has started this thread, pass the node's config to the tool.",
            tool_name,
        )


@cache
def _follow_pools() -> None:
    plain_submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @wraps(plain_submit)
    def submit(pool: ThreadPoolExecutor, job: Callable[..., Any], /, *values: Any, **named: Any) -> Any:
        if _is_watched(config := config_around()):
            job = partial(_with_config, config, job)
        return plain_submit(pool, job, *values, **named)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]


def _is_watched(config: Any) -> bool:
    return WATCHER in (config.get("configurable") or ())


def _with_config(config: Any, job: Callable[..., Any], /, *values: Any, **named: Any) -> Any:
    outer = _submitters_config.set(config)
    try:
        return job(*values, **named)
    finally:
        _submitters_config.reset(outer)
