"""Each contender lives in a process of its own, with its own threads, libraries and peak memory."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from qsample.errors import QsampleError, first_line


class Isolated:
    """An object that `factory(*arguments)` builds in a fresh process. `call` runs one of its methods there."""

    def __init__(self, factory: Callable[..., Any], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, factory, arguments), daemon=True)
        self._process.start()
        theirs.close()
        self._answer()

    def call(self, method: str, *arguments: Any) -> Any:
        with suppress(OSError):  # if it has died, the answer says so
            self._pipe.send((method, arguments))
        return self._answer()

    def close(self) -> None:
        self._pipe.close()
        self._process.kill()
        self._process.join()

    def _answer(self) -> Any:
        try:
            error, result = self._pipe.recv()
        except (EOFError, OSError):
            error, result = "its process died", None
        if error:
            raise QsampleError(error)
        return result


def _serve(pipe: Connection, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    os.dup2(sys.stderr.fileno(), 1)  # what a peer prints must not land in the report
    try:
        contender = factory(*arguments)
        pipe.send((None, None))
        while True:
            method, arguments = pipe.recv()
            pipe.send((None, getattr(contender, method)(*arguments)))
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception as error:
        pipe.send((first_line(error), None))
