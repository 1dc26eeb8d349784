"""What was read, in one line."""

from collections import Counter

from cyca.data.labels import listed, natural_order
from cyca.data.layout import Layout, folder_of, for_segmenter


def splits_of(layout: Layout) -> dict[str, int]:
    return dict(Counter(sample.split for sample in layout.samples if sample.split))


def mask_folders(layout: Layout) -> list[str]:
    return list(dict.fromkeys(folder_of(sample.mask) or "." for sample in layout.samples if sample.mask))


def left_out(layout: Layout) -> dict[str, int]:
    """How many files, for each reason."""
    counts = layout.left_out | {
        "images without masks, from a segmenter": len(layout.samples) - len(for_segmenter(layout)),
        "files that are neither images nor annotations": layout.strays,
    }
    return {reason: count for reason, count in counts.items() if count}


def in_one_line(layout: Layout, source: str, split: str | None, with_labels: bool) -> str:
    """`split` is the one that was taken."""
    samples, parts = layout.samples, []
    masks = {sample.mask for sample in samples} - {None}
    if masks:
        parts.append(
            f"{_count(len(masks), 'mask')} in {listed(mask_folders(layout), 2)}" + ", unused" * (not with_labels)
        )
    if with_labels and (classes := natural_order({sample.label for sample in samples if sample.label is not None})):
        tables = [file.relative for file, _, _ in layout.inner_tables]
        parts.append(
            f"{_count(len(classes), 'class', 'es')} ({listed(classes, 4)})"
            + f" from {listed(tables, 2)}" * bool(tables)
        )
    if not split and (splits := splits_of(layout)):
        parts.append(f"splits ({', '.join(f'{name} {count}' for name, count in splits.items())})")
    if others := sum(sample.path not in masks for sample in layout.sidecars):
        parts.append(f"{_count(others, 'other file')} of annotation")
    line = ", ".join([f"the {split} split of {source}" if split else source, _count(len(samples), "image"), *parts])
    reasons = "; ".join(f"{reason} ({count})" for reason, count in left_out(layout).items())
    return f"read {line}." + f" Left out: {reasons}." * bool(reasons)


def _count(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"
