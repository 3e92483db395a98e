"""What the open Logs do when their process forks, crashes or exits."""

import atexit
import os
import sys
import threading
from types import TracebackType
from typing import Protocol


class OpenLog(Protocol):
    def close(self) -> None: ...

    def _crashed(self, error: Exception, thread: int | None) -> None: ...

    def _before_fork(self) -> None: ...

    def _after_fork(self, in_child: bool) -> None: ...


_logs: list[OpenLog] = []
_lock = threading.RLock()
_installed: set[str] = set()


def register(log: OpenLog, crash_records: bool) -> None:
    with _lock:
        _logs.append(log)
        if "lifetime" not in _installed:
            _installed.add("lifetime")
            atexit.register(_close_all)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(
                    before=_before_fork,
                    after_in_parent=lambda: _after_fork(False),
                    after_in_child=lambda: _after_fork(True),
                )
        if crash_records and "crash" not in _installed:
            _installed.add("crash")
            _install_crash_hooks()


def unregister(log: OpenLog) -> None:
    with _lock:
        if log in _logs:
            _logs.remove(log)


def _close_all() -> None:
    for log in list(_logs):
        log.close()


def _before_fork() -> None:
    _lock.acquire()
    for log in _logs:
        log._before_fork()


def _after_fork(in_child: bool) -> None:
    try:
        for log in _logs:
            log._after_fork(in_child)
    finally:
        _lock.release()


def _install_crash_hooks() -> None:
    earlier, earlier_for_threads = sys.excepthook, threading.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier(kind, error, trace)
        # At an interactive prompt the program goes on.
        if not hasattr(sys, "ps1"):
            _crashed(error, None)

    def on_thread_exception(arguments: threading.ExceptHookArgs) -> None:
        earlier_for_threads(arguments)
        _crashed(arguments.exc_value, threading.get_ident())

    sys.excepthook, threading.excepthook = on_exception, on_thread_exception


def _crashed(error: BaseException | None, thread: int | None) -> None:
    if isinstance(error, Exception):
        for log in list(_logs):
            log._crashed(error, thread)
