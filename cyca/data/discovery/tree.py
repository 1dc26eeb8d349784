"""One walk over a folder."""

import os
from pathlib import Path

from cyca.data.layout import Sample
from cyca.errors import CycaError
from cyca.io.images import is_image

MAX_DEPTH = 64
_STRAY_FOLDERS = {"__macosx", "@eadir", "$recycle.bin"}


class Tree:
    """The visible files under `root`, each folder's own before its subfolders'. `without` is not entered."""

    def __init__(self, root: Path, without: Path | None = None, prefix: str = "") -> None:
        self.rasters: list[Sample] = []
        self.others: list[Sample] = []
        self.unreadable: list[tuple[str, str]] = []
        self._without = _identity(without) if without is not None and without.is_dir() else None
        self._visit(str(root), prefix, (_identity(root),))
        # Beside other images, arrays are more likely labels, features or depths.
        arrays = [sample for sample in self.rasters if sample.relative.lower().endswith(".npy")]
        if 0 < len(arrays) < len(self.rasters):
            self.rasters = [sample for sample in self.rasters if not sample.relative.lower().endswith(".npy")]
            self.others += arrays

    def _visit(self, folder: str, prefix: str, above: tuple[tuple[int, int], ...]) -> None:
        """`above` is the folder's ancestry, which stops loops of links."""
        if len(above) > MAX_DEPTH:
            raise CycaError(f"{folder} is nested over {MAX_DEPTH} folders deep. Move the images higher up.")
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            self.unreadable.append((folder, f"the folder cannot be read: {error.strerror}."))
            return
        folders = []
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _STRAY_FOLDERS:
                continue
            sample = Sample(entry.path.removeprefix("./"), prefix + entry.name)
            if os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
                folders.append(sample)
            else:
                (self.rasters if is_image(sample.path) else self.others).append(sample)
        for sample in folders:
            # A training run's side files hold sample sheets, which are not data.
            is_run = sample.path.endswith(".run") and os.path.isfile(os.path.join(sample.path, "run.json"))
            if (identity := _identity(sample.path)) not in above and identity != self._without and not is_run:
                self._visit(sample.path, sample.relative + "/", (*above, identity))


def _identity(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
