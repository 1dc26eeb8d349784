"""Writing files whole or not at all, and telling whether they changed."""

import contextlib
import errno
import hashlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from cyca.config.options import PathLike
from cyca.errors import CycaError, UsageError


def digest_of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def digest_of_file(path: PathLike) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def as_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def run_folder(out: Path) -> Path:
    """Where side files go when the output is not a folder of images."""
    return out.with_name(f"{out.name}.run")


def check_not_input(out: Path, *inputs: Path) -> None:
    for path in inputs:
        if out.exists() and path.exists() and out.samefile(path):
            raise UsageError(f"--out: {out} is an input, and cyca never changes those. Choose another name.")


def named_files(**options: Any) -> dict[str, Path]:
    """The options that were given, each of which must name a file."""
    files = {name: as_path(path) for name, path in options.items() if path}
    for name, path in files.items():
        if not path.is_file():
            raise UsageError(
                f"--{name}: {path} is {'a folder' if path.is_dir() else 'missing'}. Name a file, or drop --{name}."
            )
    return files


def check_replaceable(out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise UsageError(f"--out: {out} is a folder. Name a file.")
    if os.path.lexists(out) and not overwrite:
        raise CycaError(
            f"--out: {out} exists, and is not the result of this command. Choose another name, or add --overwrite."
        )


def take_lock(file: Path, wait: bool) -> contextlib.AbstractContextManager[object]:
    """Raises `filelock.Timeout` if another process has it."""
    try:
        # A marker file in place of a lock would outlive a killed run, and keep other machines out for ever.
        return filelock.FileLock(file, fallback_to_soft=False).acquire(timeout=-1 if wait else 0)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        mount = next(folder for folder in file.resolve().parents if folder.is_mount())
        raise CycaError(
            f"--out: the file system at {mount} has no file locks, which keep runs apart. "
            "Mount it with locks (on Lustre, -o flock), or choose an --out on another."
        ) from None


@contextlib.contextmanager
def locked(file: Path, busy: str | None = None) -> Iterator[None]:
    """Hold a lock among an output's side files. If another process has it, wait, or else say `busy`."""
    with contextlib.ExitStack() as stack:
        with writing_to(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(take_lock(file, wait=busy is None))
            except filelock.Timeout:
                raise CycaError(busy) from None
        yield


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Choose another --out" if isinstance(error, PermissionError) else "Make room, or choose another --out"
        raise CycaError(f"Cannot write {path}: {error.strerror}. {remedy}.") from None


def write_whole(path: Path, data: bytes, durable: bool = True) -> None:
    """The file takes its name only once it is whole, and if `durable`, on the disk."""
    temporary = path.with_name(f".cyca-{secrets.token_hex(6)}.part")
    try:
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
