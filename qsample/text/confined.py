"""Run a function in a child process, with little time and memory.

A chat template is a program, and compiling a grammar can take any amount of time, memory or stack. Neither can be
stopped from inside a process. Children are kept for the next call, and speak JSON.
"""

import atexit
import faulthandler
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qsample.errors import ParameterError, QsampleError, first_line

SECONDS = 0.7  # CPU time, so that a busy machine refuses no more than an idle one
CLOCK_SECONDS = 30  # wall time, which is the only limit on a system that is not POSIX
MEMORY = 1 << 30
STACK = 1 << 22  # half of a Linux thread's stack, so that what ran here has room to spare in the caller
MAX_CHILDREN = 8


class Exceeded(Exception):
    """The confined function exceeded one of its limits. The message lists them."""


class _Children:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.idle: list[subprocess.Popen[bytes]] = []
        self.places = threading.Semaphore(MAX_CHILDREN)

    def close(self) -> None:
        while self.idle:
            (child := self.idle.pop()).kill()
            child.communicate()

    def take(self) -> "subprocess.Popen[bytes]":
        with suppress(IndexError):
            while (child := self.idle.pop()).poll() is not None:
                child.communicate()
            return child
        start = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as it; it.serve()"
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        try:
            return subprocess.Popen([sys.executable, "-c", start], start_new_session=True, **pipes)
        except OSError as error:
            raise QsampleError(f"cannot start a process for templates and grammars: {error.strerror}") from error


_children = _Children()
atexit.register(_children.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_children.forget)


def call(function: Callable[..., Any], *arguments: Any, seconds: float = SECONDS) -> Any:
    """Call a module-level function in a child, and return its result. A QsampleError there is raised again here."""
    request = json.dumps([function.__module__, function.__name__, arguments, seconds]).encode() + b"\n"
    with _children.places:
        child, answer = _children.take(), b""
        assert child.stdin and child.stdout
        try:
            with suppress(OSError):
                child.stdin.write(request)
                child.stdin.flush()
                answer = child.stdout.readline()
        finally:
            if answer.endswith(b"\n"):
                _children.idle.append(child)
            else:
                child.kill()
                child.communicate()
    if not answer.endswith(b"\n"):
        raise Exceeded(f"{seconds:g} seconds, {MEMORY >> 30} GiB of memory or {STACK >> 20} MiB of stack")
    result, error = json.loads(answer)
    if error is not None:
        message, field, code, is_parameter = error
        raise (ParameterError if is_parameter else QsampleError)(message, field=field, code=code)
    return result


def serve() -> None:
    """Run as the child: set the limits, and answer calls until the parent's pipe closes."""
    if sys.platform != "win32":
        import resource

        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        for limit, most in ((resource.RLIMIT_AS, MEMORY), (resource.RLIMIT_CORE, 0)):
            with suppress(ValueError, OSError):  # the limit is already lower
                resource.setrlimit(limit, (most, most))
    threading.stack_size(STACK)
    threading.Thread(target=_answer_calls).start()


def _answer_calls() -> None:
    for line in sys.stdin.buffer:
        module, name, arguments, seconds = json.loads(line)
        function = getattr(importlib.import_module(module), name)
        faulthandler.dump_traceback_later(CLOCK_SECONDS, exit=True)
        _end_after(seconds)
        answer = json.dumps(_outcome(function, arguments))
        _end_after(0)
        faulthandler.cancel_dump_traceback_later()
        print(answer, flush=True)


def _end_after(cpu_seconds: float) -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def _outcome(function: Callable[..., Any], arguments: list[Any]) -> tuple[Any, Any]:
    try:
        return function(*arguments), None
    except QsampleError as error:
        return None, (first_line(error)[:1000], error.field, error.code, isinstance(error, ParameterError))
