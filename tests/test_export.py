"""ONNX files, and the examples that use them."""

import os
import subprocess
import sys
from pathlib import Path

import foreign
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import ROOT, cyca, distance, files, load, photo, records, replace_traced_tanh, save, write


def run(path, batch):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: batch})[0]


@pytest.mark.parametrize(
    ("build", "multiple"),
    [
        (foreign.resnet, 4),
        (lambda: foreign.resnet(1, blur_down=True, blur_up=True), 4),
        (lambda: foreign.unet(7, norm="instance"), 128),
    ],
    ids=["resnet", "cut", "unet"],
)
def test_export_runs_at_any_size(build, multiple):
    network = build()
    torch.save(network.state_dict(), "g.pth")
    cyca("export", "--ckpt", "g.pth", "--out", "onnx/g.onnx")
    assert files("onnx") == ["g.onnx"]
    for count, height, width in (1, 64, 64), (3, 96, 128), (2, 131, 250), (1, 3, 5):
        batch = np.stack([photo(height, width, seed=seed) for seed in range(count)])
        for pixels, result in zip(batch, run("onnx/g.onnx", batch), strict=True):
            assert result.dtype == np.uint8 and distance(result, foreign.run(network, pixels, multiple)) <= 1
    content = Path("onnx/g.onnx").read_bytes()
    assert not any(path.encode() in content for path in (str(ROOT), os.getcwd(), sys.prefix, ".py"))
    assert records(cyca("info", "onnx/g.onnx", "--json"))[0]["layout"] == "NHWC"


def test_bare_graph(network):
    cyca("export", "--ckpt", "g.pth", "--out", "g.onnx", "--bare")
    x = torch.rand(3, 3, 96, 128) * 2 - 1
    assert np.abs(run("g.onnx", x.numpy()) - network(x).detach().numpy()).max() < 1e-3
    assert "multiples of 4" in {entry.key: entry.value for entry in onnx.load("g.onnx").metadata_props}["sizes"]


def test_16_bit_model_takes_uint16(network):
    cyca("export", "--ckpt", "g.pth", "--out", "g.onnx", "--range", "0:65535")
    deep = photo(31, 45).astype(np.uint16) * 257
    assert distance(run("g.onnx", deep[None])[0], foreign.run(network, deep)) <= 2


def test_export_that_differs_is_not_written(network, monkeypatch):
    replace_traced_tanh(monkeypatch, "Sigmoid")
    assert "differs from PyTorch" in cyca("export", "--ckpt", "g.pth", "--out", "g.onnx", status=1).stderr
    assert files(".") == ["g.pth"]


@pytest.mark.parametrize("out", ["g.onnx", "g.safetensors"])
def test_rerun_and_overwrite(network, out):
    command = "export", "--ckpt", "g.pth", "--out", write(out, "mine")
    assert "--overwrite" in cyca(*command, status=1).stderr and Path(out).read_text() == "mine"
    cyca(*command, "--overwrite")
    assert "Nothing to do" in cyca(*command).stderr
    torch.save(foreign.resnet(seed=1).state_dict(), "g.pth")
    cyca(*command, status=1)
    cyca("export", "--ckpt", out, "--out", out, "--overwrite", status=2)


def test_onnx_example_reproduces_translate(network):
    save("a.png", photo(37, 51))
    cyca("export", "--ckpt", "g.pth", "--out", "g.onnx")
    cyca("translate", "--src", "a.png", "--ckpt", "g.pth", "--out", "ours.png", "--precision", "float32")
    subprocess.run([sys.executable, ROOT / "examples/run_onnx.py", "g.onnx", "a.png", "theirs.png"], check=True)
    assert distance(load("ours.png"), load("theirs.png")) <= 1


def test_shell_example(network):
    save("src/a b.png"), save("src/deep/c.JPG"), write("src/notes.txt", "")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(
        ["bash", ROOT / "examples/pipeline.sh", "src", "g.pth", "out"], check=True, env=os.environ | {"PATH": path}
    )
    assert files("out") == ["a b.png", "deep/c.JPG"]
    subprocess.run(["sha256sum", "--check", "out.sha256"], check=True)
    assert len(Path("out.sha256").read_text().splitlines()) == 2


def test_help_and_translate_import_little(network):
    save("src/a.png")
    script = "import sys, cyca.cli; cyca.cli.main(sys.argv[1:], standalone_mode=False)"
    for arguments, heavy in (
        (["--help"], ["torch", "numpy"]),
        (["translate", "--src", "src", "--ckpt", "g.pth"], ["timm", "torchvision", "onnx"]),
    ):
        log = subprocess.run(
            [sys.executable, "-X", "importtime", "-c", script, *arguments], capture_output=True, text=True, check=True
        ).stderr
        imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
        assert "click" in imported and not imported & set(heavy)


@pytest.mark.parametrize(("stated", "expected"), [(None, "1"), ("0", "0")])
@pytest.mark.parametrize(
    "code",
    ["import cyca.inference.onnx_files", f"import runpy; runpy.run_path({str(ROOT / 'examples/run_onnx.py')!r})"],
    ids=["cyca", "example"],
)
def test_telemetry_is_off_when_onnxruntime_is_imported_unless_the_user_chose(code, stated, expected):
    """Stand-ins come first on the path, so that the real library is never started with its telemetry on."""
    write("onnxruntime.py", "import os; print(os.environ.get('ORT_DISABLE_TELEMETRY'), flush=True); os._exit(0)")
    write("onnx.py", "")
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment |= {"ORT_DISABLE_TELEMETRY": stated} if stated else {}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == expected


def test_options_that_do_not_apply_are_refused(network):
    for option in ("--mean", "0"), ("--windows", "never"), ("--src", save("a.png")):
        assert option[0] in cyca("export", "--ckpt", "g.pth", "--out", "g.onnx", *option, status=2).stderr


def test_translate_keeps_the_users_thread_count(network):
    save("src/a.png")
    script = "import cyca, torch; cyca.translate('src', 'g.pth'); print(torch.get_num_threads())"
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "1"}) == b"1\n"
