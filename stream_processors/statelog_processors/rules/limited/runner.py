"""The parent's side: starts child processes, hands them calls, and replaces those that end."""

import hashlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from statelog_processors.core.rule import RuleTimedOut
from statelog_processors.rules.limited import child
from statelog_schemas.errors import InvalidInput

# All in seconds of CPU time. Loading, which imports modules, is not charged to a call.
TIME_LIMIT_SECONDS = 2.0
TIME_LIMIT_SECONDS_MIN, TIME_LIMIT_SECONDS_MAX = 0.01, 30.0
LOADING_SECONDS = 10.0
# Code that sleeps or waits uses no CPU time, so the clock ends it: late enough to allow for a busy machine.
WAIT_FACTOR, WAIT_EXTRA_SECONDS = 3, 10.0
IDLE_CHILDREN_MAX = 4

_START = f"""
import sys
channel, lifeline, *sys.path[:] = sys.argv[1:]
from {child.__name__} import serve
serve(int(channel), int(lifeline))
"""


class Runner:
    """Gives each caller a child of its own, so that none waits for another. Any thread may use it.

    A runner that one thread uses has one child. Children end with their runner.
    """

    def __init__(self) -> None:
        self._idle: list[_Child] = []
        self._lock = threading.Lock()

    def take(self) -> "_Child":
        with self._lock:
            while self._idle:
                if (found := self._idle.pop()).is_usable():
                    return found
        return _Child()

    def put_back(self, used: "_Child") -> None:
        with self._lock:
            if len(self._idle) < IDLE_CHILDREN_MAX:
                self._idle.append(used)


# For functions that keep nothing between calls, and so lose nothing when another's call ends the child.
SHARED = Runner()


class LimitedFunction:
    """The function that `recipe(*arguments)` returns, built and called in a child process.

    The recipe, all arguments and the results must be fit for pickle. Both methods raise RuleTimedOut at
    the limit, and InvalidInput if the code raises an error or ends its process.
    """

    def __init__(self, recipe: Callable[..., Any], *arguments: Any, runner: Runner = SHARED) -> None:
        self._recipe, self._arguments, self._runner = recipe, arguments, runner
        self._key = hashlib.sha256(pickle.dumps((recipe, arguments))).digest()

    def load(self) -> None:
        """Build it now, to hear of a mistake. Otherwise the first call does."""
        self._runner.put_back(self._loaded_child())

    def call(self, cpu_seconds: float, *arguments: Any) -> Any:
        process = self._loaded_child()
        try:
            return process.ask(self._key, None, arguments, cpu_seconds)
        finally:
            self._runner.put_back(process)

    def _loaded_child(self) -> "_Child":
        process = self._runner.take()
        if self._key not in process.keys:
            try:
                process.ask(self._key, self._recipe, self._arguments, LOADING_SECONDS)
            except InvalidInput:
                self._runner.put_back(process)
                raise
            process.keys.add(self._key)
        return process


class _Child:
    def __init__(self) -> None:
        self.keys: set[bytes] = set()
        self._parent_pid = os.getpid()
        self._channel, channel = socket.socketpair()
        self._replies = self._channel.makefile("rb")
        read_end, write_end = os.pipe()
        held = os.fdopen(write_end, "wb")
        with channel, os.fdopen(read_end, "rb") as lifeline:
            descriptors = channel.fileno(), lifeline.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _START, *map(str, (*descriptors, *sys.path))],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a rule prints must not get into a command's JSON.
                start_new_session=True,
            )
        files = self._replies, self._channel, held
        self._stop = weakref.finalize(self, _stop, self._process, self._parent_pid, *files)

    def is_usable(self) -> bool:
        return (
            self._parent_pid == os.getpid()
            and self._process.poll() is None
            and len(self.keys) < child.FUNCTIONS_MAX
        )

    def ask(self, key: bytes, recipe: Any, arguments: tuple[Any, ...], cpu_seconds: float) -> Any:
        request = pickle.dumps((key, recipe, arguments, cpu_seconds))
        wait_seconds = WAIT_FACTOR * cpu_seconds + WAIT_EXTRA_SECONDS
        try:
            self._channel.settimeout(wait_seconds)
            self._channel.sendall(request)
            succeeded, result = pickle.load(self._replies)
        except TimeoutError:
            self._stop()
            raise RuleTimedOut(f"it gave no answer for {wait_seconds:g} s, and was cut off") from None
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            self._stop()
            raise self._why_it_ended(cpu_seconds) from None
        except BaseException:
            self._stop()  # Its answer would be taken for that to the next request.
            raise
        if not succeeded:
            raise InvalidInput(result)
        return result

    def _why_it_ended(self, cpu_seconds: float) -> Exception:
        status = self._process.returncode
        if status == -signal.SIGPROF:
            return RuleTimedOut(f"it ran for more than {cpu_seconds:g} s of CPU time, and was cut off")
        how = f"exited with status {status}" if status >= 0 else f"was ended: {signal.strsignal(-status)}"
        return InvalidInput(f"the process that ran it {how}")


def _stop(process: "subprocess.Popen[bytes]", parent_pid: int, *files: Any) -> None:
    if parent_pid == os.getpid() and process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    for file in files:
        file.close()
