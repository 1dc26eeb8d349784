"""Images whose labels must not count."""

from collections.abc import Sequence
from operator import itemgetter

from cyca.data.dataset import digests_of, refuse
from cyca.data.layout import Item, Layout
from cyca.errors import CycaError
from cyca.io.files import digest_of_bytes


def by_content(layouts: Sequence[Layout], option: str) -> tuple[list[Item], str]:
    """In the order of their contents, so that not even the names of class folders can steer training. And a digest."""
    refuse([problem for layout in layouts for problem in layout.unreadable])
    items = [Item(item.path, item.relative) for layout in layouts for item in layout.items]
    if len(items) < 2:
        raise CycaError(f"{option}: {layouts[0].root} has one image. This needs more, and best some hundreds.")
    digests = digests_of([item.path for item in items])
    ordered = [item for _, item in sorted(zip(digests, items, strict=True), key=itemgetter(0))]
    return ordered, digest_of_bytes("".join(sorted(digests)).encode())
