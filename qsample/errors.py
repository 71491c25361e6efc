"""Errors whose message is meant for the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class QsampleError(Exception):
    """Something the user can act on. The command line prints it without a traceback.

    `field` is the argument or parameter at fault, and `code` the kind of fault. They are for programs, which must
    never read the message.
    """

    def __init__(self, message: str = "", *, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field, self.code = field, code

    def at(self, where: str) -> Self:
        """The same error, with the place where it was found before its message."""
        return type(self)(f"{where}: {self}", field=self.field, code=self.code)


class ParameterError(QsampleError, ValueError):
    """An argument, sampling parameter or prompt is out of range or of the wrong type."""


@contextmanager
def at(where: str) -> Iterator[None]:
    """Put a place, such as a file and a line, before the message of an error that is raised inside."""
    try:
        yield
    except QsampleError as error:
        if not where:
            raise
        raise error.at(where) from error


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for quoting inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextmanager
def needing_the_full_install(job: str) -> Iterator[None]:
    """Explain a failed import of a package that the small install, which only runs bundles, does not have."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise QsampleError(
            f"{job} needs {error.name}, which is not installed. Install qsample with its dependencies: `pip install .`"
        ) from error
