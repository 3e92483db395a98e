"""Starts `python -m MODULE` by forking a template process that has done the imports already.

Imports take most of the time that a command or a service needs to start. A forked one is a process like
any other: it has its own arguments, environment, folder and streams, takes signals, and ends as Python
does. Only pytest turns this on, so benchmarks start new interpreters. So do the tests of the installed
package, and all tests if STATELOG_TEST_NO_FORKING is set.

Run as a program, this file is the template. It imports nothing of pytest's, which would then be in each fork.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
from functools import cache

IMPORTED = (
    "statelog_server.cli",
    "statelog_server.serving",
    "statelog_server.runtime.pipeline.embedded",
    "statelog_server.runtime.pipeline.kafka",
    "statelog_server.runtime.standalone",
    "genai_prices",
    "pyarrow",
)
REQUEST_BYTES_MAX = 200_000

_template_env = None
_lock = threading.Lock()


def enable(env):
    global _template_env
    if sys.platform == "linux" and not os.environ.get("STATELOG_TEST_NO_FORKING"):
        _template_env = env


def start(command, *, env, stdin=None, stdout, stderr, cwd=None, template=0):
    """Like subprocess.Popen, with open files for streams. Forks of one `template` share their hash seed."""
    command = [*map(os.fsdecode, command)]
    request = json.dumps([command[2:], env, os.path.abspath(cwd or ".")]).encode()
    if not (
        _template_env
        and command[:2] == [sys.executable, "-m"]
        and _read_at_start(env) == _read_at_start(_template_env)
        and len(request) <= REQUEST_BYTES_MAX
    ):
        return subprocess.Popen(command, env=env, stdin=stdin, stdout=stdout, stderr=stderr, cwd=cwd)
    ours, reports = _line()
    with _lock, open(os.devnull) as nothing, reports:
        files = [each.fileno() for each in (stdin or nothing, stdout, stderr, reports)]
        socket.send_fds(_template(template), [request], files)
    return Forked(command, ours)


def run(command, *, env, input=None, timeout, cwd=None):
    """Like subprocess.run, with the output captured as text."""
    with contextlib.ExitStack() as stack:
        stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
        # Input comes through a pipe, as from a shell: a command must not count on seeking in it.
        reading, writing = os.pipe()
        with open(reading) as stdin:
            process = start(command, env=env, stdin=stdin, stdout=stdout, stderr=stderr, cwd=cwd)
        threading.Thread(target=_feed, args=(writing, input or ""), daemon=True).start()
        try:
            process.wait(timeout)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, process.returncode, stdout.read(), stderr.read())


class Forked:
    """The part of subprocess.Popen that tests use. The fork's parent reports its id, and later its status."""

    def __init__(self, command, reports):
        self.args, self.returncode = command, None
        self._reports, self._lock = reports, threading.Lock()
        self.pid = int(reports.recv(100))

    def poll(self):
        with self._lock:
            if self.returncode is None and self._has_ended(0):
                self.returncode = int(self._reports.recv(100))
            return self.returncode

    def wait(self, timeout=None):
        self._has_ended(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._reports.close()

    def _has_ended(self, timeout):
        watch = select.poll()
        watch.register(self._reports, select.POLLIN)
        return bool(watch.poll(None if timeout is None else timeout * 1000))


def _line():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _feed(pipe, text):
    with contextlib.suppress(BrokenPipeError), open(pipe, "w") as stream:
        stream.write(text)


def _read_at_start(env):
    """The variables that Python reads as it starts. A fork cannot have other values of them."""
    return {name: value for name, value in env.items() if name.startswith(("PYTHON", "LC_", "LANG", "TZ"))}


@cache
def _template(_number):
    """The line to a template, which ends when the line closes."""
    ours, theirs = _line()
    with theirs:
        command = [sys.executable, "-P", __file__]
        process = subprocess.Popen(command, env=_template_env, stdin=theirs, stdout=subprocess.DEVNULL)
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours


def _put_off_chdb():
    """Have each fork load chDB on first use, or all would share its threads' state and its random numbers."""

    def attribute(name):
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get("chdb") is stand_in:
            del sys.modules["chdb"]
        return getattr(importlib.import_module("chdb"), name)

    stand_in = sys.modules["chdb"] = types.ModuleType("chdb")
    stand_in.__getattr__ = attribute


def _serve():
    """Returns in each fork, with what it is to run."""
    # Ctrl-C is for pytest and the forks.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()
    _put_off_chdb()
    for name in IMPORTED:
        importlib.import_module(name)
    assert "chdb._chdb" not in sys.modules and threading.active_count() == 1
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=os.dup(0)) as line:
        while True:
            request, files, _, _ = socket.recv_fds(line, REQUEST_BYTES_MAX, 4)
            if not request:
                os._exit(0)
            if os.fork() == 0:
                break
            for each in files:
                os.close(each)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
    *streams, reports = files
    if pid := os.fork():
        _report(pid, streams, reports)
    signal.signal(signal.SIGINT, on_interrupt)
    for number, each in enumerate(streams):
        os.dup2(each, number)
    for each in files:
        os.close(each)
    return json.loads(request)


def _report(pid, streams, reports):
    """Be the parent of one fork, since only a parent learns how a process ended."""
    try:
        for each in (0, 1, 2, *streams):
            os.close(each)
        os.write(reports, b"%d" % pid)
        os.write(reports, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _become(arguments, env, folder):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.argv[:] = arguments
    sys.path.insert(0, folder)
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _become(*_serve())
