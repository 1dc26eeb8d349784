"""What Linux says of this process and its container. Elsewhere the files are missing, and say nothing."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def groups(controller: str) -> Iterator[tuple[Path, int]]:
    """The folders of its control group and those above it, each with the version of cgroups."""
    pattern = rf"^\d+:(|[^:\n]*\b{controller}\b[^:\n]*):/(.*)$"
    for controllers, group in re.findall(pattern, text(PROC / "self/cgroup"), re.M):
        for level in Path(group), *Path(group).parents:
            yield CGROUPS / controllers / level, 1 if controllers else 2


def number(file: Path, name: str = "") -> int:
    """0 if there is none."""
    match = re.search(rf"^{name}[:\s]*(\d+)", text(file), re.M)
    return int(match[1]) if match else 0


def text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(errors="replace")
    return ""
