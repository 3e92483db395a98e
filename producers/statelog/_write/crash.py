"""The record that an unhandled exception leaves."""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Iterable

from statelog._write.writer import Writer
from statelog.cause import Cause
from statelog.errors import Paused, Stopped

FRAMES_MAX = 40
THREADS_MAX = 50
TEXT_LENGTH_MAX = 32_000
TIMEOUT_SECONDS = 5.0

logger = logging.getLogger("statelog")


def is_ordered(error: BaseException) -> bool:
    """Whether a directive has ended the work, which is no failure. Tasks report that as a group."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_ordered, error.exceptions))
    return isinstance(error, Stopped | Paused)


def record(writers: Iterable[Writer], error: BaseException, timeout_seconds: float = TIMEOUT_SECONDS) -> None:
    """Log each agent's last state with the traceback and the threads' stacks. Never raises."""
    if is_ordered(error):
        return
    deadline = time.monotonic() + timeout_seconds
    text = "".join(traceback.format_exception(error, limit=-FRAMES_MAX))
    stacks = {"threads": _stacks()}
    for writer in writers:
        # Whoever holds the lock may be stuck, which is often why the program is dying.
        left = deadline - time.monotonic()
        if left <= 0 or not writer.lock.acquire(timeout=left / 2):
            continue
        try:
            if writer.is_writable:
                cause = Cause("exception", type(error).__name__, "", stacks, _cut(writer.masker.text(text)))
                writer.commit(writer.live, "crash", "crashed", cause, anchor_reason="crash", if_full="raise")
        except Exception as failure:  # The program's own exception is the one to be seen.
            logger.error("The crash of agent %r was not logged. %s", writer.agent_id, failure)
        finally:
            writer.lock.release()


def _stacks() -> dict[str, str]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return {
        f"{names.get(ident, 'thread')} ({ident})": "".join(traceback.format_stack(frame, FRAMES_MAX))
        for ident, frame in list(sys._current_frames().items())[:THREADS_MAX]
        if names.get(ident) not in ("statelog-shipper", "statelog-leases", "statelog-guard")
    }


def _cut(text: str) -> str:
    half = TEXT_LENGTH_MAX // 2
    return text if len(text) <= TEXT_LENGTH_MAX else f"{text[:half]}\n[...]\n{text[-half:]}"
