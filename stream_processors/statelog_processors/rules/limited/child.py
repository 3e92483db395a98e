"""The child process: builds the functions that its parent asks for, and calls them.

A request is (key, recipe, arguments, CPU seconds). With a recipe, which is a callable and its arguments,
the child builds a function and keeps it under the key. Without one, it calls that function.
A reply is (True, result) or (False, what went wrong).
"""

import fcntl
import os
import pickle
import resource
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from statelog_schemas.errors import InvalidInput

MEMORY_BYTES_MAX = 2 * 1024**3
FUNCTIONS_MAX = 1000


def serve(channel_fd: int, lifeline_fd: int) -> None:
    _die_with_parent(lifeline_fd)
    for limit, most in ((resource.RLIMIT_DATA, MEMORY_BYTES_MAX), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # The limit is lower already.
            resource.setrlimit(limit, (most, most))
    os.set_inheritable(channel_fd, False)
    channel = socket.socket(fileno=channel_fd)
    channel.setblocking(True)
    requests = channel.makefile("rb")
    functions: dict[bytes, Callable[..., Any]] = {}
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError):
        while True:
            key, recipe, arguments, cpu_seconds = pickle.load(requests)
            # Nothing handles the SIGPROF of this timer, so the kernel ends the process, GIL or not.
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            try:
                if recipe is not None:
                    functions[key] = recipe(*arguments)
                reply = True, None if recipe else functions[key](*arguments)
            except BaseException as error:
                reply = False, _describe(error)
            signal.setitimer(signal.ITIMER_PROF, 0)
            channel.sendall(pickle.dumps(reply))
    os.killpg(0, signal.SIGKILL)  # Threads and processes that a rule started would live on.


def _die_with_parent(lifeline_fd: int) -> None:
    """Only the parent holds the other end of this pipe. When it closes, Linux sends SIGIO, which is fatal.

    PR_SET_PDEATHSIG would not do: it fires when the thread that started the child ends.
    """
    for number in (signal.SIGIO, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
    watcher = select.poll()
    watcher.register(lifeline_fd)
    if watcher.poll(0):
        os._exit(0)  # The parent died while we were starting.


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return "it tried to exit"
    if isinstance(error, MemoryError):
        return f"it needed more than {MEMORY_BYTES_MAX // 1024**3} GiB of memory"
    return str(error) if type(error) is InvalidInput else f"{type(error).__name__}: {error}"
