"""Errors whose message is meant for the user."""

from collections.abc import Iterator
from contextlib import contextmanager


class QsampleError(Exception):
    """Something the user can act on. The command line prints it without a traceback."""


class ParameterError(QsampleError, ValueError):
    """An argument, sampling parameter or prompt is out of range or of the wrong type."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for quoting inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextmanager
def needing_the_full_install(job: str) -> Iterator[None]:
    """Wraps imports that the small install, which only runs bundles, does not have."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise QsampleError(
            f"{job} needs {error.name}, which is not installed. Install qsample with its dependencies: `pip install .`"
        ) from error
