"""Detection datasets: COCO, Pascal VOC and YOLO. Each format reads its objects, and writes them for other images."""

from cyca.data.boxes.base import BoxSet as BoxSet
from cyca.data.layout import Layout


def boxes_in(layout: Layout) -> list[BoxSet]:
    """Some datasets come in two formats at once."""
    if not layout.sidecars:
        return []
    from cyca.data.boxes.coco import Coco
    from cyca.data.boxes.voc import Voc
    from cyca.data.boxes.yolo import Yolo

    return [found for kind in (Coco, Voc, Yolo) if (found := kind(layout)).images or found.problems]
