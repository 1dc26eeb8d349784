"""A folder of outputs that knows which of its files cyca made, and from what.

Each run appends to a journal of its own, so shards do not wait for each other. An entry is written before its file is
moved into place. A kill at any moment therefore leaves no file that a later run could take for someone else's.
"""

import contextlib
import enum
import json
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from cyca.errors import CycaError
from cyca.files import digest_of_bytes, digest_of_file, locked, writing_to

SIDE_FOLDER = ".cyca"


class Origin(NamedTuple):
    """What an output was made from. The stamp is taken before the source is read, and spares reading it again."""

    settings: str
    stamp: str
    digest: str
    facts: dict[str, object] | None = None  # what the command wants remembered of it


class Entry(NamedTuple):
    out: str
    settings: str
    source_stamp: str
    source_digest: str
    stamp: str
    digest: str
    facts: dict[str, object] | None = None


class State(enum.Enum):
    TO_DO = enum.auto()
    DONE = enum.auto()
    OTHER_SETTINGS = enum.auto()
    FOREIGN = enum.auto()
    INPUT = enum.auto()


def source_stamp(path: str) -> str:
    """Includes the change time, which no program can set back."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def _output_stamp(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}"


class OutputFolder:
    def __init__(self, root: Path, inputs: Iterable[str], side: Path | None = None) -> None:
        self.root, self.side = root, side or root / SIDE_FOLDER
        self._prefix = "" if root == Path() else os.path.join(root, "")
        self._inputs = inputs
        self._input_identities: set[tuple[int, int]] | None = None
        self._entries: dict[str, list[Entry]] = {}
        self._read: dict[Path, int] = {}  # bytes of each journal
        self.catch_up()

    def catch_up(self) -> bool:
        """Read what other runs have noted since the last time. Returns whether there was anything."""
        before = sum(self._read.values())
        for journal in sorted(self.side.glob("outputs-*.jsonl")):
            with journal.open("rb") as lines:
                lines.seek(self._read.setdefault(journal, 0))
                for line in lines:
                    if line.endswith(b"\n"):  # or else it is being written, or was cut off by a kill
                        self._read[journal] += len(line)
                        with contextlib.suppress(ValueError, TypeError):
                            entry = Entry(**json.loads(line))
                            self._entries.setdefault(entry.out, []).append(entry)
        return sum(self._read.values()) > before

    def path(self, relative: str) -> str:
        return self._prefix + relative

    def state(self, relative: str, source: str, settings: str) -> State:
        path = self.path(relative)
        try:
            status = os.lstat(path)
        except OSError:
            return State.TO_DO
        if self._is_input(status):
            return State.INPUT
        entries = self._entries.get(relative, [])
        ours = [entry for entry in entries if entry.stamp == _output_stamp(status)]
        if not ours and entries and os.path.isfile(path):  # copying a folder changes its times
            digest = digest_of_file(path)
            ours = [entry for entry in entries if entry.digest == digest]
        if not ours:
            # A power cut can leave a renamed file empty.
            return State.TO_DO if entries and status.st_size == 0 else State.FOREIGN
        ours = [entry for entry in ours if entry.settings == settings]
        if not ours:
            return State.OTHER_SETTINGS
        if source_stamp(source) in {entry.source_stamp for entry in ours}:
            return State.DONE
        unchanged = os.path.isfile(source) and digest_of_file(source) in {entry.source_digest for entry in ours}
        return State.DONE if unchanged else State.TO_DO

    def facts_of(self, relative: str) -> dict[str, object]:
        """What was noted of the file that is there now."""
        entries, path = [entry for entry in self._entries.get(relative, []) if entry.facts], self.path(relative)
        if not entries or not os.path.isfile(path):
            return {}
        digest = digest_of_file(path) if len(entries) > 1 else entries[0].digest
        return next((entry.facts or {} for entry in entries if entry.digest == digest), {})

    def facts(self) -> dict[str, dict[str, object]]:
        return {relative: facts for relative in sorted(self._entries) if (facts := self.facts_of(relative))}

    def _is_input(self, status: os.stat_result) -> bool:
        if self._input_identities is None:
            self._input_identities = set()
            for path in self._inputs:
                for look in os.lstat, os.stat:
                    with contextlib.suppress(OSError):
                        found = look(path)
                        self._input_identities.add((found.st_dev, found.st_ino))
        return (status.st_dev, status.st_ino) in self._input_identities

    @contextlib.contextmanager
    def writing(self, claims: Collection[str]) -> Iterator[Callable[[str, Origin, bytes | Path], None]]:
        """Yield a thread-safe function that publishes bytes, or a copy of a file, under a relative path.

        No other live run may have claimed any of the same paths.
        """
        run = secrets.token_hex(6)
        scratch, turn = self.side / f"partial-{run}", threading.Lock()

        def publish(relative: str, origin: Origin, content: bytes | Path) -> None:
            temporary, path = f"{scratch}/{threading.get_ident()}", self.path(relative)
            if isinstance(content, Path):
                shutil.copyfile(content, temporary)
                digest = digest_of_file(temporary)
            else:
                with open(temporary, "wb") as file:
                    file.write(content)
                digest = digest_of_bytes(content)
            entry = Entry(relative, *origin[:3], _output_stamp(os.stat(temporary)), digest, origin.facts)
            with turn:
                journal.write(json.dumps(entry._asdict()).encode() + b"\n")
                journal.flush()
            try:
                os.replace(temporary, path)
            except FileNotFoundError:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.replace(temporary, path)

        with contextlib.ExitStack() as stack:
            with locked(self.side / "claims.lock"), writing_to(self.side):
                self._check_other_runs(claims)
                stack.callback(_remove, scratch)
                stack.enter_context(filelock.FileLock(f"{scratch}.lock"))
                scratch.mkdir()
                (scratch / "claims.json").write_text(json.dumps(list(claims)))
                journal = stack.enter_context((self.side / f"outputs-{run}.jsonl").open("ab"))
            yield publish

    def _check_other_runs(self, claims: Collection[str]) -> None:
        """A live run holds its lock. What the others left half written is removed."""
        for scratch in self.side.glob("partial-" + "?" * 12):
            try:
                with filelock.FileLock(f"{scratch}.lock", timeout=0):
                    _remove(scratch)
            except filelock.Timeout:
                with contextlib.suppress(FileNotFoundError):  # it has just ended
                    if both := set(json.loads((scratch / "claims.json").read_bytes())).intersection(claims):
                        raise CycaError(
                            f"--out: another run is writing {self.path(min(both))}. Wait for it, or give each run "
                            "its own --shard."
                        ) from None
            except PermissionError:  # another user's
                continue


def _remove(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(f"{scratch}.lock")
