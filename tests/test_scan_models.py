"""Models and generators that are trained on volumes and many-band rasters."""

import json
from pathlib import Path

import nibabel
import numpy as np
import onnxruntime
import pydicom
import pytest
import rasterio
import torch
from helpers import ROOT, cyca, files, records, report, save, write
from scans import AFFINE, PATIENT, bands_in, dicom, generator, nifti, raster, values

from cyca.data.dataset import Dataset
from cyca.data.selection import select
from cyca.stages.one_generator import split
from cyca.stages.prepare import hold_out

QUICK = "--arch", "compact", "--recipe", "plain"


def organ(seed, slices=4):
    """A volume in Hounsfield units with a block of tissue, and its mask."""
    random, mask = np.random.default_rng(seed), np.zeros((32, 32, slices), np.uint8)
    top, left = random.integers(2, 16, 2)
    mask[top : top + 14, left : left + 14] = 1
    return (random.normal(-700, 40, mask.shape) + 750.0 * mask).astype(np.int16), mask


def organs(folder="src", count=3):
    """As nnU-Net names them."""
    for index in range(count):
        volume, mask = organ(index)
        nifti(f"{folder}/imagesTr/case_{index:03}_0000.nii.gz", volume)
        nifti(f"{folder}/labelsTr/case_{index:03}.nii.gz", mask.astype(np.float32))


def fields(folder, count=6, gain=1.0):
    """Five bands, of which only the last tells the classes apart."""
    for number, name in enumerate(("crop", "water")):
        for index in range(count):
            bands = values(5, 16, 16, low=500, high=900, dtype=np.float32, seed=7 * index)
            bands[4] = bands[4] / 1e4 + 0.3 * number
            raster(f"{folder}/{name}/{index}.tif", bands * np.float32(gain), left=1e4 * (2 * index + number))


def run(path, array):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: array})[0]


def test_a_segmenter_learns_from_volumes_and_gives_volumes():
    organs()
    assert (
        report("train", "model", "--src", "src", "--out", "m.safetensors", *QUICK, "--steps", 60)["source_images"] == 12
    )
    (low,), (high,) = (card := report("info", "m.safetensors"))["preprocessing"]["input_range"]
    assert -900 < low < -750 and 100 < high < 250 and card["format_version"] == 6
    assert report("eval", "--ckpt", "m.safetensors", "--src", "src")["miou"] > 0.8
    volume, mask = organ(9)
    nifti("new/a.nii.gz", volume)
    dicom("new/1.2.840.7", volume[..., 0])
    cyca("predict", "--ckpt", "m.safetensors", "--src", "new", "--out", "masks", "--overlay")
    assert files("masks") == ["1.2.840.7.png", "a.nii.gz", "classes.txt", "overlays/1.2.840.7.jpg", "overlays/a.jpg"]
    made = nibabel.load("masks/a.nii.gz")
    assert np.allclose(made.affine, AFFINE) and (np.asarray(made.dataobj) == mask).mean() > 0.93
    cyca(
        "augment",
        "--src",
        "src",
        "--ckpt",
        "m.safetensors",
        "--out",
        "more",
        "--copies",
        1,
        "--config",
        write("c.toml", 'augmentations = ["tone"]'),
    )
    copy = nibabel.load("more/imagesTr/aug1_case_000_0000.nii.gz")
    assert copy.get_data_dtype() == np.int16 and np.corrcoef(copy.get_fdata().ravel(), organ(0)[0].ravel())[0, 1] > 0.9
    assert not np.array_equal(copy.dataobj, organ(0)[0]) and report("info", "more")["masks"] == 3
    sides = [
        path for folder in ("m.safetensors.run", "more/.cyca") for path in Path(folder).rglob("*") if path.is_file()
    ]
    assert sides and not any(PATIENT[:8].encode() in path.read_bytes() for path in sides)


@pytest.mark.slow
def test_a_classifier_learns_each_bands_range_and_exports_it():
    fields("src")
    cyca(
        "train",
        "model",
        "--src",
        "src",
        "--out",
        "m.safetensors",
        *QUICK,
        "--steps",
        60,
        "--config",
        write("c.toml", "batch_size = 12"),
    )
    cyca("export", "--ckpt", "m.safetensors", "--out", "m.onnx")
    for ckpt in "m.safetensors", "m.onnx":
        assert report("eval", "--ckpt", ckpt, "--src", "src")["accuracy"] == 1
    raw = np.stack([np.moveaxis(bands_in(f"src/{name}/0.tif"), 0, -1) for name in ("crop", "water")])
    assert run("m.onnx", raw).argmax(1).tolist() == [0, 1]
    raster("odd/a.tif", values(4, 16, 16))
    error = records(cyca("predict", "--ckpt", "m.safetensors", "--src", "odd", "--json", status=1))[0]["error"]
    assert "4 bands, and the network takes 5" in error


def test_a_translator_learns_between_sensors_and_its_graph_agrees():
    fields("src", 2)
    fields("tgt", 2, gain=10)
    cyca(
        "train",
        "translator",
        "--src",
        "src/crop",
        "--tgt",
        "tgt/crop",
        "--out",
        "g",
        "--steps",
        2,
        "--config",
        write("c.toml", "batch_size = 2"),
    )
    ranges = report("info", "g/g_st.safetensors")["preprocessing"]
    assert np.allclose(np.array(ranges["input_range"]) * 10, ranges["output_range"])
    cyca("translate", "--src", "src/crop", "--ckpt", "g/g_st.safetensors", "--out", "out")
    cyca("export", "--ckpt", "g/g_st.safetensors", "--out", "g.onnx")
    made = np.moveaxis(run("g.onnx", np.moveaxis(bands_in("src/crop/0.tif"), 0, -1)[None].copy())[0], -1, 0)
    assert np.allclose(made, bands_in("out/0.tif"), rtol=2e-3)


@pytest.mark.slow
def test_a_large_raster_is_learnt_in_tiles_and_gets_a_mask_on_its_grid(monkeypatch):
    monkeypatch.setattr("cyca.io.scans.geotiff.WHOLE_PIXELS", 5000)
    monkeypatch.setattr("cyca.data.slices.TILE", 32)
    mask = (np.indices((100, 150)) // 20).sum(0) % 2
    bands = (values(4, 100, 150, low=100, high=400) + [[[0]], [[0]], [[0]], [[900]]] * mask).astype(np.uint16)
    bands[:, :10] = 0
    raster("src/images/a.tif", bands, nodata=0)
    save("src/masks/a.png", mask.astype(np.uint8))
    cyca("train", "model", "--src", "src", "--out", "m.safetensors", *QUICK, "--steps", 60)
    cyca("predict", "--ckpt", "m.safetensors", "--src", "src/images", "--out", "masks")
    with rasterio.open("masks/a.tif") as made, rasterio.open("src/images/a.tif") as given:
        assert (made.crs, made.transform, made.nodata) == (given.crs, given.transform, 255)
        assert (made.read(1)[:10] == 255).all() and (made.read(1)[10:] == mask[10:]).mean() > 0.9
    assert np.sum(report("eval", "--ckpt", "m.safetensors", "--src", "src")["confusion"]) < 20 * 32 * 32


def test_adapting_reports_on_any_bands():
    fields("classes", 2)
    for index in range(2):
        raster(f"src/images/{index}.tif", bands := values(7, 32, 32, seed=index))
        raster(f"src/masks/{index}.tif", (bands[:1] > 500).astype(np.uint8))
    config = write("c.toml", 'augmentations = ["colour"]\nbatch_size = 2\nguard = false')
    for src in "src", "classes":
        options = "--arch", "compact", "--steps", 3, "--config", config
        summary = report("adapt", "--src", src, "--tgt", src, "--out", f"{src}.safetensors", *options)
        assert "data:image/" in Path(summary["report"]).read_text()


def test_grey_scans_can_be_redrawn(backbones, monkeypatch):
    monkeypatch.setattr("cyca.translation.monitor.fault_of", lambda *_: (None, "is not judged"))
    nifti("src/a.nii", values(2, 66, 66).T, np.eye(4))
    options = "--arch", "redraw", "--steps", 1, "--config", write("c.toml", "batch_size = 1\ncrop = 32")
    cyca("train", "translator", "--src", "src", "--tgt", "src", "--out", "g", *options)
    cyca("translate", "--src", "src", "--ckpt", "g/g_st.safetensors", "--out", "out")
    assert nibabel.load("out/a.nii").shape == (66, 66, 2)


def test_a_volume_or_a_sheet_of_tiles_is_never_on_both_sides_of_a_split():
    for index in range(10):
        nifti(f"src/v{index}.nii", values(8, 8, 3, seed=index), np.eye(4))
        for part in range(3):
            dicom(f"src/s{index}-{part}.dcm", values(8, 8), series=f"1.2.{index + 1}")
            raster(f"src/t{index}-{part}.tif", values(1, 8, 8), left=1e4 * index + 80 * (2 * part % 3))
    samples = select(Path("src")).samples
    images = Dataset(samples, torch.zeros(90).long(), lambda pixels: pixels.permute(0, 3, 1, 2), ((0.0,), (1e3,)))

    def origins(part):
        return {Path(part.sample_at(index).path).name[:2] for index in range(len(part))}

    pairs = [hold_out(images, seed, 100, True) for seed in range(4)]
    for kept, held in [*pairs, split(images.part(torch.randperm(90, generator=torch.Generator().manual_seed(0))), 9)]:
        assert len(held) >= 9 and not origins(kept) & origins(held)
    assert {name[0] for _, held in pairs for name in origins(held)} == set("vst")


def test_a_mask_on_another_grid_is_refused():
    organs(count=2)
    nifti("src/labelsTr/case_001.nii.gz", organ(1, slices=3)[1])
    assert "Give them one grid" in cyca("train", "model", "--src", "src", "--out", "m.safetensors", status=1).stderr
    nifti("src/labelsTr/case_000.nii.gz", organ(0)[1], np.eye(4))
    assert "lies another way" in json.dumps(report("info", "src", status=1)["problems"])
    assert "one grid" in json.dumps(report("info", "src", status=1)["problems"])


def test_a_labeler_judges_a_volume_slice_by_slice():
    stored_segmenter = ROOT / "tests/formats/segmenter-v1.safetensors"
    dicom("src/a.dcm", np.moveaxis(organ(0)[0], -1, 0).copy())
    generator()
    (record,) = records(
        cyca(
            "translate",
            "--src",
            "src",
            "--ckpt",
            "g.safetensors",
            "--out",
            "out",
            "--labeler",
            stored_segmenter,
            "--json",
        )
    )
    assert (record["slices"], record["labels_kept"]) == (4, 1) and pydicom.dcmread("out/a.dcm").NumberOfFrames == 4


def test_format_version_6_opens():
    raster("a.tif", bands := values(2, 16, 16, low=0, high=90))
    cyca("translate", "--src", "a.tif", "--ckpt", ROOT / "tests/formats/bands-v6.safetensors", "--out", "b.tif")
    assert np.array_equal(bands_in("b.tif"), bands + np.reshape([10, 50], (2, 1, 1)))
