"""One self-contained page. Users' names reach it only through the template, which escapes them."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
import torch
from matplotlib.figure import Figure
from torch import Tensor

from cyca.io.images import Image, encode
from cyca.io.pixels import as_picture

SOURCE_COLOUR, TARGET_COLOUR = "#2a78d6", "#eb6834"


@dataclass
class Section:
    title: str
    note: str
    chart: str = ""
    rows: Sequence[str] = ()
    columns: Mapping[str, Sequence[float]] = field(default_factory=dict)
    images: Sequence[tuple[str, str, str]] = ()
    across: int | None = None  # images in a row; otherwise as many small ones as fit
    colours: Sequence[tuple[int, int, int]] = ()  # of the rows


def render(title: str, verdict: str, facts: Mapping[str, object], sections: Sequence[Section]) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("cyca", "reports"), autoescape=True)
    facts = {name.replace("_", " "): _shown(value) for name, value in facts.items() if name != "reason"}
    return templates.get_template("report.html").render(title=title, verdict=verdict, facts=facts, sections=sections)


def _shown(value: object) -> object:
    if isinstance(value, dict):
        value = [f"{name}: {inner}" for name, inner in value.items()]
    return (
        ", ".join(value) or "none" if isinstance(value, list) else _number(value) if isinstance(value, float) else value
    )


def _number(value: float) -> str:
    """All but a PSNR are shares."""
    return f"{value:.1%}" if value <= 2 else f"{value:.1f}"


def _inline(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _chart(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, metadata={"Software": None})
    return _inline(buffer.getvalue(), "png")


def inline_image(x: Tensor) -> str:
    """A CHW image, as uint8 or in 0..1."""
    pixels = as_picture(x.permute(1, 2, 0))
    kind = "png" if pixels.numel() < 20_000 else "jpeg"
    return _inline(encode(Image(pixels.contiguous().cpu().numpy()), kind), kind)


def curves(history: Sequence[Mapping[str, Any]]) -> Section:
    series: dict[tuple[str, str], list[tuple[int, float]]] = {}
    for line in sorted(history, key=lambda line: (line["stage"] != "source", line["step"])):
        for name, value in line["losses"].items():
            series.setdefault((line["stage"], name), []).append((line["step"], value))
    columns = max(min(len(series), 4), 1)
    rows = max(-(-len(series) // columns), 1)
    figure = Figure((max(2.45 * columns, 5), 2.1 * rows), layout="constrained")
    for index, ((stage, name), points) in enumerate(series.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        axes.plot(*zip(*points, strict=True), color=SOURCE_COLOUR, marker="." * (len(points) < 3))
        axes.set_title(f"{stage}: {name}", fontsize=10)
        axes.tick_params(labelsize=8)
    return Section("Curves", "Each stage's losses, by step.", _chart(figure) if series else "")


def features_chart(panels: Mapping[str, tuple[Tensor, Tensor]]) -> Section:
    figure = Figure((9.8, 4), layout="constrained")
    for index, (title, domains) in enumerate(panels.items(), 1):
        parts = [
            torch.nn.functional.normalize(part[:: len(part) // 1000 + 1].nan_to_num().cpu(), dim=1) for part in domains
        ]
        joined = torch.cat(parts)
        joined -= joined.mean(0)
        points = joined @ torch.pca_lowrank(joined, min(6, *joined.shape), center=False)[2][:, :2]
        axes = figure.add_subplot(1, len(panels), index, title=title, xticks=[], yticks=[])
        for part, name, colour in zip(
            points.split(list(map(len, parts))), ("source", "target"), (SOURCE_COLOUR, TARGET_COLOUR), strict=True
        ):
            axes.scatter(part[:, 0], part[:, 1], s=7, alpha=0.5, color=colour, label=name, linewidths=0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", markerscale=3, frameon=False)
    return Section(
        "Features",
        "The two main axes of the network's features. Where adaptation works, the colours overlap.",
        _chart(figure),
    )
