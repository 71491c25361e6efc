"""The errors of reading a recording. They do not name it: the caller knows what the user calls it."""

from collections.abc import Iterator
from contextlib import contextmanager

from qsample.errors import ParameterError, QsampleError


def unreadable(reason: str) -> ParameterError:
    return ParameterError(reason, field="audio", code="invalid_audio")


def check_length(seconds: float, max_seconds: int | None) -> None:
    if max_seconds is not None and seconds > max_seconds:
        raise ParameterError(f"it is over the limit of {max_seconds} seconds", field="audio", code="audio_too_long")


@contextmanager
def using_the_temporary_folder() -> Iterator[None]:
    """Wraps work on a temporary file, so that a full disk gives a message."""
    try:
        yield
    except OSError as error:
        advice = "Make room there, or set TMPDIR to another folder."
        raise QsampleError(f"cannot write to the temporary folder: {error.strerror or error}. {advice}") from error
