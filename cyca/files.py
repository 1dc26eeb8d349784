"""Writing files whole or not at all, and telling whether they changed."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from cyca.errors import CycaError, UsageError
from cyca.settings import PathLike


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


def check_replaceable(out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise UsageError(f"--out: {out} is a folder. Name a file.")
    if os.path.lexists(out) and not overwrite:
        raise CycaError(
            f"--out: {out} exists, and is not the result of this command. Choose another name, or add --overwrite."
        )


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".cyca-{secrets.token_hex(6)}.part")
    try:
        yield temporary
        if durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise CycaError(f"Cannot write {path}: {error.strerror}. Free some space, or choose another --out.") from None
    finally:
        temporary.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as temporary:
        temporary.write_bytes(data)
