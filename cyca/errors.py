"""Failures that a user can mend. Each message names the file or option, and the remedy."""


class CycaError(Exception):
    """An input or a run failed. The command line exits with status 1."""


class UsageError(CycaError):
    """The options cannot work together. The command line exits with status 2."""


def explain(error: BaseException) -> str:
    """One line on what went wrong, without Python's decorations."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error).strip().split("\n")[0] or type(error).__name__
