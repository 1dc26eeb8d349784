"""`redraw` where a segmenter gives each pixel a class."""

import pytest
import torch
from helpers import files, report, scenes, write
from torch.nn import functional as F

from cyca.data.dataset import Dataset
from cyca.engine.crop_loader import CropLoader, as_signed
from cyca.methods.redrawing import Redraw, Redrawing
from cyca.models.generators import GeneratorShape, build_generator
from cyca.models.ops import PlainOps
from cyca.translation import monitor


def loader(large):
    """Class 0 is the ground, 1 covers the top `large` rows, and 2 is a speck. Pixels show their class."""
    maps = torch.zeros(3, 96, 96, dtype=torch.uint8)
    maps[:, :large], maps[1, 80:92, 4:16] = 1, 2
    grain = torch.randint(20, (3, 3, 96, 96), dtype=torch.uint8)
    images = Dataset.holding(100 * maps[:, None] + grain, torch.zeros(3).long())
    return CropLoader(images, (32, 32), 3, 0, lambda x: (x[:, 0] * 2.55).long())


def test_a_step_is_the_one_written_out_by_hand(monkeypatch):
    torch.manual_seed(0)
    generator = build_generator(GeneratorShape(family="redraw", width=4, depth=0, norm="none")).initialise(0)
    generator.head.weight.data.normal_(std=0.02)
    method = Redrawing(generator, [loader(40), loader(8)], Redraw(batch_size=3, crop=32), torch.device("cpu"), kinds=3)
    method.prepare(0, 0)
    assert method.shared.tolist() == [1, 1, 1]
    batch = method.fetch(lambda weights, count: torch.arange(3))
    for side in "01":
        assert all((batch[f"map{side}"][kind] == kind).any() for kind in range(3))

    method.discriminator.eval()
    monkeypatch.setattr(torch, "rand", lambda *shape, **_: torch.ones(shape))  # so that all are mirrored
    x, classes = as_signed(batch["x0"]).flip(3), batch["map0"].flip(2)
    after = generator.trunk.run(PlainOps(), generator(x))[1:]

    def classes_at(maps):
        return F.interpolate(classes[:, None], maps.shape[2:], mode="nearest-exact")[:, 0].long()

    fooled = []
    for scores in method.discriminator(after):
        own = classes_at(scores)
        weights = [1 / ((own == kind).float().mean() + 0.05) * (own == kind) for kind in range(3)]
        fooled.append(
            sum((weights[kind] * F.softplus(-scores[:, kind])).sum() for kind in range(3)) / sum(weights).sum()
        )
    losses = method.step(batch, torch.zeros(()), lambda *_: None)
    assert losses["adversarial"].item() == pytest.approx(sum(fooled).item() / 3, rel=1e-3)


def test_photos_with_masks_are_redrawn_unless_the_settings_are_another_methods():
    command = "train", "translator", "--tgt", scenes("tgt", 2, (112, 120)), "--out", "g", "--dry-run", "--src"
    plan = report(*command, scenes("src", 2, (112, 120)))
    assert "redraw" in plan["network"] and plan["settings"]["change"] < Redraw().change
    assert "light" in report(*command, "src/images")["network"]
    assert "light" in report(*command, "src", "--config", write("c.toml", "cycle = 3"))["network"]


@pytest.mark.slow
def test_cycada_redraws_for_a_segmenter_of_photos(backbones, monkeypatch):
    monkeypatch.setattr(monitor, "fault_of", lambda *_: (None, "is not judged"))
    scenes("src", 2, (112, 120)), scenes("tgt", 2, (112, 120), shifted=True)
    config = "augmentations = []\nguard = false\nbatch_size = 2\n"
    config += "[source]\nbatch_size = 2\n[translator]\nbatch_size = 1\ncrop = 32"
    command = (
        "adapt",
        "--src",
        "src",
        "--tgt",
        "tgt",
        "--out",
        "m.safetensors",
        "--recipe",
        "cycada",
        "--arch",
        "compact",
    )
    assert report(*command, "--steps", 6, "--config", write("c.toml", config))["stages"]["translated"] == "done"
    assert files("m.safetensors.run/generators") == ["g_st.safetensors"]
