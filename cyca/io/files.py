"""Writing files whole or not at all, and telling whether they changed."""

import contextlib
import errno
import hashlib
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from cyca.config.options import PathLike
from cyca.errors import CycaError, UsageError
from cyca.io.hub_models import CONFIG, ON_HUB, PROCESSOR, WEIGHTS, downloaded


def digest_of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def digest_of_file(path: PathLike) -> str:
    """Or of a model's folder. An ONNX file's weights may lie in a file beside it, which counts too."""
    digests = [_digest_of_one(file) for file in model_files(Path(path))]
    return digests[0] if len(digests) == 1 else digest_of_bytes(" ".join(digests).encode())


def _digest_of_one(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def as_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def checkpoint_path(ckpt: PathLike) -> Path:
    """The file or folder that --ckpt names. One on Hugging Face is downloaded first."""
    return downloaded(match[1]) if (match := ON_HUB.fullmatch(str(ckpt))) else as_path(ckpt)


def weight_files(folder: Path) -> list[Path]:
    """Of a model in transformers' or timm's form, whole or in shards."""
    patterns = WEIGHTS, "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin"
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])


def is_model_folder(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and bool(weight_files(folder))


def model_files(path: Path) -> list[Path]:
    if path.is_dir():
        beside = [path / CONFIG, path / PROCESSOR, *weight_files(path)]
        return [file for file in beside if file.is_file()]
    beside = [path.with_name(path.name + end) for end in (".data", "_data") if path.suffix.lower() == ".onnx"]
    return [path, *(file for file in beside if file.is_file())]


def run_folder(out: Path) -> Path:
    """Where side files go when the output is not a folder of images."""
    return out.with_name(f"{out.name}.run")


def check_not_input(out: Path, *inputs: Path) -> None:
    for path in *inputs, *(file for one in inputs for file in model_files(one)):
        if out.exists() and path.exists() and out.samefile(path):
            raise UsageError(f"--out: {out} is an input, and cyca never changes those. Choose another name.")


def named_files(**options: Any) -> dict[str, Path]:
    """The options that were given, each of which must name a file. --ckpt may name a model's folder."""
    files = {name: (checkpoint_path if name == "ckpt" else as_path)(path) for name, path in options.items() if path}
    for name, path in files.items():
        if not (path.exists() if name == "ckpt" else path.is_file()):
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
    write_together({path: data}, durable)


def write_together(files: Mapping[Path, bytes], durable: bool = True) -> None:
    """None takes its name until all are whole."""
    parts = {path: path.with_name(f".cyca-{secrets.token_hex(6)}.part") for path in files}
    try:
        for path, part in parts.items():
            with writing_to(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with part.open("wb") as file:
                    file.write(files[path])
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
        for path, part in parts.items():
            with writing_to(path):
                part.replace(path)
    finally:
        for part in parts.values():
            with contextlib.suppress(OSError):
                part.unlink()
