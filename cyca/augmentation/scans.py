"""Samples of scans. Nothing moves in them, since a scan's metadata says where each value lies."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cyca.augmentation.processor import Augmenting
from cyca.data.layout import Sample
from cyca.data.slices import TILE
from cyca.data.transforms import IN_PLACE
from cyca.engine.loop import seed_of
from cyca.inference.folders import Record
from cyca.inference.scan_jobs import Storing, pieces_of, writing
from cyca.io import scans
from cyca.io.files import digest_of_file
from cyca.io.levels import ends, for_network
from cyca.io.pixels import levels_of
from cyca.io.scans.base import Plane, Result

MARGIN = 32


def augment_scan(processor: Augmenting, parts: dict[str, Sample], job: Any, kind: str) -> Record:
    """`parts` are the source's labelled images and slices, by path. All slices of a volume get the same draws."""
    sampler, levels, path = processor.sampler, processor.card.preprocessing.input_range, job.sample.path
    sampler = replace(sampler, transforms=[name for name in sampler.transforms if name in IN_PLACE], has_boxes=False)
    storing, losses = Storing(), []
    with scans.open_scan(path, kind) as scan:
        seed = seed_of(processor.seed, job.copy, scan.series or job.sample.relative)

        def work(index: int, plane: Plane) -> np.ndarray:
            pixels = torch.from_numpy(for_network(scan.image_of(plane), levels))
            low, high = levels_of(pixels.dtype, levels)
            x = ((pixels.float() - low) / (high - low)).clamp(0, 1).permute(2, 0, 1)[None].to(processor.device)
            if part := parts.get(f"{path}@{index}") or parts.get(path):
                labels = processor.label_of(part)[None].to(processor.device)
            else:  # a window of a raster, where the model's own answer stands in
                with torch.no_grad():
                    labels = sampler.logits(x).argmax(1)
            made = sampler(x.contiguous(), labels, [seed], job.copy)[0]
            losses.append([sampler.losses(one, labels).item() for one in (x, made)])
            span = ends(levels)[1] if levels and pixels.is_floating_point() else high - low
            return storing.changed(plane, (made - x)[0].permute(1, 2, 0).cpu().numpy() * span)

        def write(out: str) -> None:
            scan.write(
                out, pieces_of(scan, work, TILE - 2 * MARGIN, MARGIN), Result(scan.bands, f"{job.settings}{job.copy}")
            )
            job.facts.update(processor.facts_of(job, *np.mean(losses, 0).tolist()))

        job.facts = {"src": path}
        for mask in job.more:
            processor.publish(mask, digest_of_file(mask.sample.path), Path(mask.sample.path))
        processor.publish(job, digest_of_file(path), writing(write))
    storing.report(path)
    return {name: value for name, value in job.facts.items() if name != "src"}
