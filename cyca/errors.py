"""Failures that a user can mend. Each message names the file or option, and the remedy."""


class CycaError(Exception):
    """An input or a run failed. The command line exits with status 1."""


class UsageError(CycaError):
    """The options cannot work together. The command line exits with status 2."""


class LostRank(CycaError):
    """Another process of the job is gone. It will have said why, if it could."""


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's allocators, oneDNN and ONNX Runtime raise errors that only their words tell apart.
    words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "Failed to allocate memory")
    return type(error).__name__.endswith("MemoryError") or any(word in str(error) for word in words)


def explain(error: BaseException) -> str:
    """One line on what went wrong, without Python's decorations."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error).strip().split("\n")[0] or type(error).__name__
