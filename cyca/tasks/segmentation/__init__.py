"""One class for each pixel."""

from typing import Any

from cyca.data.layout import Layout, has_masks
from cyca.errors import CycaError, UsageError
from cyca.tasks.base import Problems, Task


def _describe(layout: Layout) -> tuple[dict[str, Any], Problems]:
    """Each class's frequency and what is ignored. Also what would stop training, or be stretched in it."""
    from cyca.tasks.segmentation.masks import Masks

    masks = Masks([layout])
    problems: Problems = [(mask, f"the mask is {sizes}. Give them one size.") for mask, sizes in masks.misfits()]
    try:
        masks.interpret()
    except UsageError:  # they hold no classes, but may well be mattes or depth maps
        return {}, masks.problems + problems
    except CycaError as error:
        return {}, [*masks.problems, (str(layout.root), error)]
    frequencies = (round(fraction, 5) for fraction in masks.frequencies.mean(0).tolist())
    facts = {
        "mask_classes": dict(zip(masks.classes, frequencies, strict=True)),
        "class_lists": list(map(str, masks.class_lists)),
        "ignored_values": list(masks.ignored),
        "masks_with_stray_pixels": masks.strays,
    }
    return facts, problems + masks.problems


TASK = Task("segmenter", "segmentation", "images with masks", has_masks, _describe)
