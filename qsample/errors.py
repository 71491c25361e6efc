"""Errors whose message is meant for the user."""


class QsampleError(Exception):
    """Something the user can act on. The command line prints it without a traceback."""


class ParameterError(QsampleError, ValueError):
    """An argument, sampling parameter or prompt is out of range or of the wrong type."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for quoting inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
