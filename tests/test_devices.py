"""Every command on a stand-in for a GPU, which refuses mixed devices and whatever else the real one refuses."""

import copy
import functools
import gc
import json
import os
import weakref
from pathlib import Path

import fake_gpu
import fake_teachers
import pytest
import timm
import torch
from helpers import bars, cyca, files, report, weights, write
from jobs import JOBS, Job, lay_out
from test_methods import CPU, parts  # noqa: F401
from test_ranks import note_weights

from cyca.engine import cuda_graphs
from cyca.engine.stepper import Stepper
from cyca.methods.adda import Adda, Adversarial
from cyca.methods.supervised import Supervised

SCENES = "--src scenes --tgt hazy --out work/m.safetensors --steps 10 --config"
ONE_WAY = "train translator --src large --out work/out --steps 4 --config one.toml"
# The longer commands leave one kind of GPU, or both, to a release.
SLOW = {("redraw", "cuda")} | {(name, "cuda") for name in ("augment mada", "cut", "copy")}
SLOW |= {(name, "mps") for name in ("redraw", "cut", "copy", "cycada", "segmenter", "teachers", "backbone", "mada")}
COMMANDS = {name: command.replace(" --device cpu", "") for name, command in JOBS.items() if name != "export"} | {
    "translate in tiles": "translate --src scenes/images --ckpt g.pth --tile 32 --out work/out --labeler m.safetensors",
    "predict classes": "predict --src src --ckpt m.safetensors",
    "eval": "eval --src scenes --ckpt segmenter.safetensors",
    "eval a generator": "eval --src src --tgt tgt --ckpt g.pth --weights r.pth",
    "augment mada": "augment --src src --recipe mada --steps 5 --config ascent.toml --copies 1 --out work/out",
    "checked augmentations": "train model --src src --out work/m.safetensors --steps 5 --size 20",
    "mada": "train model --src src --out work/m.safetensors --steps 8 --size 20 --config mada.toml",
    "adda": "adapt --src src --tgt tgt --recipe adda --out work/m.safetensors --steps 10 --config few.toml",
    "backbone": "adapt --src large --tgt large --out work/m.safetensors --steps 10 --config backbone.toml",
    "teachers": "adapt --classes across,down --tgt large --out work/m.safetensors --steps 5 --config student.toml",
    "without source": "adapt --ckpt m.safetensors --tgt tgt --out work/m.safetensors --steps 5 --config alone.toml",
    "shot": "adapt --ckpt m.safetensors --tgt tgt --recipe shot --out work/m.safetensors --steps 5 --config alone.toml",
    "estimate": "eval --ckpt m.safetensors --tgt tgt --src src",
    "segmenter": f"adapt {SCENES} few.toml",
    "frozen segmenter": f"adapt {SCENES} frozen.toml --ckpt segmenter.safetensors",
    "redraw": f"{ONE_WAY} --tgt large --arch redraw",
    "cut": f"{ONE_WAY} --tgt large --recipe cut",
    "copy": f"{ONE_WAY} --teacher g.pth",
    "cycada": f"adapt {SCENES} cycada.toml --recipe cycada",
}


@pytest.fixture(autouse=True)
def inputs(in_empty_folder):
    lay_out(), bars("large", 4, side=72)
    few, ascent = 'batch_size = 4\naugmentations = ["zoom", "tone"]\n', "ascent_steps = 2\nautoencoder_steps = 5\n"
    write("few.toml", f"{few}[source]\nbatch_size = 4"), write("frozen.toml", f"{few}trained_gmacs = 0")
    write("ascent.toml", ascent), write("mada.toml", f'{ascent}recipe = "mada"\nbatch_size = 4')
    write(
        "backbone.toml",
        f'arch = "test_resnet"\npretrained = false\ntrained_gmacs = 0.001\nfitted_teacher = true\n{few}',
    )
    write("one.toml", "pretrained = false\nbatch_size = 1\ncrop = 32")
    write("alone.toml", few), write("student.toml", f'arch = "lenet"\n{few}')
    write("cycada.toml", f"{few}[source]\nbatch_size = 4\n[translator]\nbatch_size = 2\ncritic_width = 4\nanchor = 50")


def prepare(kind, then=None, **options):
    from cyca.augmentation import transform_check

    transform_check.PROBE_STEPS = 5
    fake_teachers.install()
    fake_gpu.install(kind, **options)
    if then:
        then()


def on(kind, command, status=0, **options):
    job = Job(command, functools.partial(prepare, kind, **options))
    assert job.wait() == status, job.stderr
    return job


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        pytest.param(name, kind, marks=[pytest.mark.slow] * ((name, kind) in SLOW))
        for name in COMMANDS
        for kind in ("cuda", "mps")
    ],
)
def test_every_command_runs_on_the_gpu_and_names_it(name, kind):
    if "r.pth" in COMMANDS[name]:
        torch.save(timm.create_model("resnet18").state_dict(), "r.pth")
    job = on(kind, COMMANDS[name])
    assert f"Device: {kind}:0" in job.stderr and "without a CUDA graph" not in job.stderr
    assert files("work") if "--out" in COMMANDS[name] else job.stdout


def misuse():
    gpu = torch.ones(3, device="mps")
    for mistake in lambda: gpu + torch.ones(3), gpu.double, gpu.numpy, lambda: torch.ones(3)[gpu.long()]:
        with pytest.raises((RuntimeError, TypeError)):
            mistake()
    assert (gpu * torch.tensor(2.0))[torch.arange(2)].device == torch.device("mps", 0) and gpu.cpu().is_cpu


def test_the_stand_in_refuses_what_a_gpu_refuses():
    assert "kind" in on("mps", "info g.pth", then=misuse).stdout


LEARNS = "train model --src src --recipe plain --arch lenet --steps 40 --config c.toml --json --out m2.safetensors"


def overflow_at_first():
    from cyca.engine import stepper

    stepper.FIRST_SCALE = 2.0**24


def test_a_card_without_bfloat16_learns_in_float16_and_recovers_from_overflows():
    write("c.toml", "batch_size = 8")
    on("cuda", LEARNS, bfloat16=False, then=overflow_at_first)
    assert report("eval", "--ckpt", "m2.safetensors", "--src", "src")["accuracy"] > 0.9
    (steps,) = {
        int(one) for name, one in weights("m2.safetensors.run/state-source.safetensors").items() if ".step" in name
    }
    assert 25 < steps < 40  # those that overflowed were skipped


def test_a_batch_that_does_not_fit_goes_through_in_parts_and_gives_the_same_model():
    """Adam magnifies rounding from step to step, so one step is compared."""
    write("c.toml", "batch_size = 8\nmixed_precision = false\nlearning_rate = 1e-3")
    command = LEARNS.replace("lenet", "convnet").replace("40", "1")
    assert "parts" not in on("cuda", command).stderr
    room = 3 * sum(one.nbytes for one in weights("m2.safetensors").values()) + 2_000_000
    assert "of 8 goes through in 4 parts" in on("cuda", command.replace("m2", "m3"), free=room).stderr
    whole, split = weights("m2.safetensors"), weights("m3.safetensors")
    assert max((whole[name] - split[name]).abs().mean() for name in whole) < 1e-7


@pytest.mark.parametrize("kind", [Supervised, Adda])
def test_parts_add_up_to_the_gradients_of_the_batch(parts, kind):  # noqa: F811
    gradients = []
    for count in 1, 3:
        model, source, target = copy.deepcopy(parts)
        frozen = Adversarial(discriminator_rate=1e-12, sharing="tied")
        torch.manual_seed(0)
        method = Adda(model, source, target, frozen) if kind is Adda else Supervised(model, source, kind.Settings())
        stepper = Stepper(method.train(), CPU, mixed=False)
        stepper._parts = count
        stepper.step(method.fetch(lambda weights, size: torch.arange(12)), 0.5)
        gradients.append([one.grad for one in method.parameters() if one.requires_grad])
    torch.testing.assert_close(*gradients)


def read_on_the_host():
    step = Supervised.step
    Supervised.step = lambda method, batch, *rest: float(batch["y"].sum()) >= 0 and step(method, batch, *rest)


def fail_to_record():
    def record(work, stream):
        raise RuntimeError("operation not permitted")

    cuda_graphs.record = record


def test_a_step_that_cannot_be_recorded_is_never_half_recorded(monkeypatch):
    command = COMMANDS["train model"]
    assert "without a CUDA graph" in on("cuda", command, then=read_on_the_host).stderr
    command += " --overwrite --seed 1"
    assert "CYCA_CUDA_GRAPHS=0" in on("cuda", command, 1, then=fail_to_record).stderr
    job = Job(command, functools.partial(prepare, "cuda", fail_to_record), {"CYCA_CUDA_GRAPHS": "0"})
    assert job.wait() == 0


def record_one_at_a_time():
    graphs = weakref.WeakSet()

    def record(work, stream):
        assert not graphs
        work(), print("recorded")
        graphs.add(replay := lambda: None)
        return replay

    gc.disable()
    cuda_graphs.record = record


def test_a_graph_is_freed_before_the_next_is_recorded():
    assert on("cuda", COMMANDS["adapt"], then=record_one_at_a_time).stdout.count("recorded") == 2


def note_draws():
    from torch import distributed

    start = distributed.init_process_group
    distributed.init_process_group = lambda backend, *rest: start("gloo", *rest)
    draws, prepare_step, step = Path(f"draws-{os.environ['RANK']}"), Supervised.prepare, Supervised.step

    def noting(function):
        def noted(*arguments):
            with draws.open("a") as file:
                print(json.dumps([function.__name__, torch.rand(1, device="cuda").item()]), file=file)
            return function(*arguments)

        return noted

    Supervised.prepare, Supervised.step = noting(prepare_step), noting(step)
    note_weights()


def test_ranks_on_gpus_decide_on_the_same_numbers_and_augment_with_their_own():
    shared = {"WORLD_SIZE": "2", "CYCA_RENDEZVOUS": Path("meeting").absolute().as_uri(), "GLOO_SOCKET_IFNAME": "lo"}
    ready = functools.partial(prepare, "cuda", note_draws)
    jobs = [Job(COMMANDS["train model"], ready, shared | {"RANK": rank}, rank) for rank in "01"]
    assert [job.wait() for job in jobs] == [0, 0]
    one, other = (list(map(json.loads, Path(f"draws-{rank}").read_text().splitlines())) for rank in "01")
    assert len(one) > 20 and all((a == b) == (a[0] == "prepare") for a, b in zip(one, other, strict=True))


@pytest.mark.parametrize("fault", ["old driver", "old card"])
def test_a_gpu_that_this_pytorch_cannot_use_gets_one_line_with_the_remedy(fault, monkeypatch):
    write("bin/nvidia-smi", "").chmod(0o755)
    (
        monkeypatch.setenv("PATH", str(Path("bin").absolute()), os.pathsep),
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", False),
    )
    found = torch.device("cuda") if fault == "old card" else None
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: found)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    ones = torch.ones

    def no_kernel(*size, device=None, **options):
        if device == torch.device("cuda", 0):
            raise RuntimeError("CUDA error: no kernel image is available\nand much more")
        return ones(*size, device=device, **options)

    monkeypatch.setattr(torch, "ones", no_kernel)
    command = COMMANDS["predict classes"].split()
    (line,) = cyca(*command, "--quiet").stderr.splitlines()
    assert "The CPU is used" in line and "--torch-backend auto" in line
    assert "--torch-backend auto" in cyca(*command, "--device", "cuda", status=2).stderr
    assert not cyca(*command, "--quiet", "--device", "cpu").stderr
