"""Watching a translator train: sample sheets, the report, and which generators may go out."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cyca.engine.run import Run
from cyca.engine.state import Position
from cyca.io.files import write_whole
from cyca.io.levels import AnyRange, is_per_band, whole_range
from cyca.io.pixels import pad_for, with_channels
from cyca.models.checkpoints.format import GeneratorCard, Intensities, pack
from cyca.models.generators import Generator, GeneratorShape
from cyca.models.labeler import Labeler
from cyca.reports import page
from cyca.reports.translation import as_png, sheet
from cyca.translation.checks import fault_of, structure_kept

log = logging.getLogger(__name__)
NAMES = "g_st.safetensors", "g_ts.safetensors"
SECONDS_BETWEEN_SHEETS = 30


class Monitor:
    """Looks at the generators now and then. Only sound ones reach --out."""

    def __init__(
        self,
        run: Run,
        generators: Sequence[Generator],
        samples: Sequence[Tensor],
        levels: Sequence[AnyRange | None],
        shapes: Sequence[GeneratorShape],
        labeler: Labeler | None,
        facts: dict[str, Any],
        is_paired: bool = False,
    ) -> None:
        """There are `samples`, in -1..1, and `levels` for both domains, even if there is one generator.

        If it `is_paired`, the second samples are what the first should become.
        """
        self.is_paired = is_paired
        self.run, self.generators, self.samples, self.levels, self.shapes = run, generators, samples, levels, shapes
        self.labeler, self.facts, self.advice = labeler, facts, ""
        self.steps, self._shown = 0, -math.inf

    def saved(self, position: Position) -> None:
        self.steps = position.step
        if not position.finished and time.monotonic() - self._shown >= SECONDS_BETWEEN_SHEETS:
            self.publish(finished=False)
            self._shown = time.monotonic()

    @torch.no_grad()
    def publish(self, finished: bool) -> dict[str, Any]:
        run = self.run
        faults: dict[str, str] = {}
        sound, sentences, rows = {}, [], []
        for side, (name, generator, x) in enumerate(zip(NAMES, self.generators, self.samples, strict=False)):
            made = translated(generator, x)
            fault, sentence = fault_of(x, made, self.samples[1 - side], self.is_paired)
            sentences.append(f"{name} {sentence}.")
            rows += [(x + 1) / 2, (made + 1) / 2]
            content = pack(generator.state_dict(), self._card(side))
            if fault is None or (fault == "unchanged" and finished):  # harmless, though no success
                sound[run.out / name] = content
            elif finished:
                sentences[-1] += self._set_aside(name, content)
            faults |= {name: fault} if fault else {}
        if len(self.generators) == 1:
            rows.append((self.samples[1] + 1) / 2)
            run.set_aside_inherited(run.out / NAMES[1])
        summary = self.facts | {"steps": self.steps}
        summary |= self._figures(rows[0], rows[1], finished) | summary  # figures from held-out images stand
        reason = " ".join(sentences) + self.advice
        if faults and finished:
            reason += " Try more --steps, another --seed or --arch, or a --labeler; and check that the folders differ."
        image = sheet(rows)
        write_whole(run.folder / f"samples/{self.steps:07}.png", as_png(image))
        last = "target images, and theirs" if len(self.generators) > 1 else "and what they should look like"
        note = f"From the top: source images, their translations, {last}."
        sections = [page.Section("Samples", note, page.inline_image(image)), page.curves(run.history())]
        report = page.render(run.out.name, reason if finished else f"Still training. {reason}", summary, sections)
        if not finished:
            run.publish(sound, report)
            return {}
        log.log(logging.ERROR if faults else logging.INFO, "%s", reason)
        return run.finish(sound, report, summary | {"faults": faults, "reason": reason})

    def _figures(self, x: Tensor, made: Tensor, finished: bool) -> dict[str, float]:
        figures = {"structure_kept": structure_kept(2 * x - 1, 2 * made - 1).mean().item()}
        if self.labeler is not None and finished:
            figures["labels_kept"] = (
                (self.labeler.predictions(x) == self.labeler.predictions(made)).float().mean().item()
            )
        return figures

    def _set_aside(self, name: str, content: bytes) -> str:
        """Keep a faulty generator out of --out, and say where it is."""
        run = self.run
        write_whole(run.folder / f"rejected-{name}", content)
        earlier = " So is the previous run's." * run.set_aside_inherited(run.out / name)
        earlier += f" {run.out} keeps an earlier, sound one." * (run.out / name).exists()
        return f" It is set aside in {run.folder}.{earlier}"

    def _out_range(self, side: int) -> AnyRange | None:
        """Where the other domain's range does not apply, values stay in their own, if the bands allow."""
        shape, given = self.shapes[side], self.levels[side]
        is_alike = shape.in_channels == shape.out_channels or {shape.in_channels, shape.out_channels} == {1, 3}
        made = self.levels[1 - side] if is_per_band(given) else whole_range(self.levels[1 - side])
        return made or (given if is_alike else (0, 255))

    def _card(self, side: int) -> GeneratorCard:
        given = self.levels[side]
        return GeneratorCard(
            architecture=self.shapes[side],
            preprocessing=Intensities(input_range=given, output_range=given and self._out_range(side)),
            recipe={"name": self.facts["recipe"], "steps": self.steps},
        )


@torch.no_grad()
def translated(generator: Generator, x: Tensor) -> Tensor:
    seen = with_channels(x.permute(0, 2, 3, 1), generator.shape.in_channels)  # `redraw` takes grey as colour
    padded = pad_for(seen, generator.multiple, generator.smallest).permute(0, 3, 1, 2)
    parts = padded.split(max(2**18 // padded[0, 0].numel(), 1))
    return torch.cat([generator(part) for part in parts])[..., : x.shape[2], : x.shape[3]]
