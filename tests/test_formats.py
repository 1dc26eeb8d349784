"""File formats beyond the usual five, and kinds of TIFF."""

import io
import subprocess
import sys
from pathlib import Path

import foreign
import imagecodecs
import numpy as np
import pytest
import rasterio
import tifffile
from helpers import ROOT, cyca, distance, files, photo, records, save, write
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from cyca import CycaError
from cyca.io.images import Image as Decoded
from cyca.io.images import decode, encode, losses_in, read_image


def translate(*more, **options):
    return cyca(
        "translate", "--src", "src", "--ckpt", "g.pth", "--out", "out", "--precision", "float32", *more, **options
    )


@pytest.mark.parametrize(
    ("suffix", "tolerance"), [("gif", 5), ("avif", 2), ("jp2", 0), ("j2k", 0), ("ppm", 0), ("pgm", 0), ("pbm", 0)]
)
def test_rarer_formats_come_back_in_their_own(pass_through, suffix, tolerance):
    path = save(f"src/a.{suffix}", Image.fromarray(photo()).convert({"pgm": "L", "pbm": "1"}.get(suffix, "RGB")))
    translate()
    with Image.open(path) as before, Image.open(f"out/a.{suffix}") as after:
        assert after.format == before.format
        assert np.abs(np.asarray(after.convert("RGB"), int) - before.convert("RGB")).mean() <= tolerance
    assert suffix != "j2k" or Path("out/a.j2k").read_bytes()[:4] == path.read_bytes()[:4]


@pytest.mark.parametrize(("codec", "suffix"), [("avif", "avif"), ("jpeg2k", "jp2"), ("jpegxl", "jxl")])
@pytest.mark.parametrize("bits", [10, 12])
def test_a_stated_depth_needs_no_range_and_is_kept(network, codec, suffix, bits):
    white = 2**bits - 1
    pixels = (photo() * (white / 255)).round().astype(np.uint16)
    write(f"src/a.{suffix}", getattr(imagecodecs, f"{codec}_encode")(pixels, bitspersample=bits))
    translate()
    data = Path(f"out/a.{suffix}").read_bytes()
    assert getattr(imagecodecs, f"{codec}_info")(data)["bitspersample"] == bits
    result = getattr(imagecodecs, f"{codec}_decode")(data) * (255 / white)
    assert distance(result.round(), foreign.run(network, photo())) <= 1


def test_deep_netpbm_keeps_its_maximum(pass_through):
    data = b"P6\n32 24\n4095\n" + (photo().astype(np.uint16) * 16).astype(">u2").tobytes()
    write("src/a.ppm", data)
    translate()
    assert Path("out/a.ppm").read_bytes() == data


def test_label_maps_keep_their_stored_values():
    labels, buffer = np.array([[0, 1, 2], [2, 1, 0]], np.uint8), io.BytesIO()
    image = Image.fromarray(labels)
    image.putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0])
    image.save(buffer, "gif")
    for data in buffer.getvalue(), b"P2 # labels\n3 2\n2\n0 1 2 # top\n2 1 0\n", b"P5 3 2 2 " + labels.tobytes():
        assert distance(decode(data, palette_indices=True).pixels, labels) == 0
        assert decode(data).pixels.max() >= 200


@pytest.mark.parametrize("orientation", [2, 3, 6, 7])
def test_avif_is_turned_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    with Image.open(save("a.avif", exif=exif, quality=100, subsampling="4:4:4")) as image:
        assert distance(read_image("a.avif").pixels, np.asarray(ImageOps.exif_transpose(image))) <= 3


def test_broken_videos_and_animations_are_named_with_the_remedy(network):
    save("src/good.png")
    write("src/clip.MP4", b"\0\0\0\x18ftypmp42")
    for name in "moving.gif", "moving.avif":
        save(f"src/{name}", save_all=True, append_images=[Image.fromarray(photo(seed=1))])
    errors = {Path(record["src"]).name: record.get("error") for record in records(translate("--json", status=1))}
    assert "damaged" in errors["clip.MP4"] and "animation" in errors["moving.gif"] == errors["moving.avif"]
    translate("--exclude", "*.mp4", "--exclude", "moving.*")
    assert files("out") == ["good.png"]


@settings(max_examples=60)
@given(
    st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4)),
    st.sampled_from(["u1", "u2"]),
    st.sampled_from(["avif", "jpeg2000", "jpegxl", "netpbm"]),
)
def test_rarer_lossless_formats_round_trip(shape, dtype, kind):
    planes = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)
    channels = 1 if shape[2] < 3 else 3
    alpha = planes[..., -1:] if shape[2] > channels and kind != "netpbm" else None
    picture = Decoded(planes[..., :channels].copy(), alpha=alpha)
    back = decode(encode(picture, kind))
    assert distance(back.planes(), picture.planes()) <= (8 if "four lowest bits" in losses_in(picture, kind) else 0)


@given(st.sampled_from(["gif", "avif", "jpeg2000", "jpegxl", "netpbm"]), st.integers(0, 150), st.integers(0, 255))
def test_a_damaged_byte_in_a_rarer_format_gives_a_picture_or_a_clear_error(kind, position, value):
    data = bytearray(encode(Decoded(photo(8, 8)), kind))
    data[position] = value
    try:
        assert decode(bytes(data)).pixels.shape[2] in (1, 3)
    except CycaError as error:
        assert str(error).endswith(".")


def tiff(name, planes, **options):
    tifffile.imwrite(write(f"src/{name}", b""), planes, **{"photometric": "rgb", "metadata": None} | options)


GEO = [
    (33550, "d", 3, (0.5, 0.5, 0.0), True),
    (33922, "d", 6, (0.0, 0.0, 0.0, 4e5, 5e6, 0.0), True),
    (34735, "H", 12, (1, 1, 0, 2, 1026, 34737, 7, 0, 3072, 0, 1, 25832), True),
    (34737, "s", 0, "UTM 32|", True),
]


@pytest.mark.parametrize("orientation", [1, 4, 6, 7])
@pytest.mark.parametrize("order", "<>")
def test_a_geotiff_keeps_its_place(pass_through, orientation, order):
    tiff("a.tif", photo(), extratags=[*GEO, (274, "H", 1, orientation, True)], byteorder=order)
    translate()
    with rasterio.open("src/a.tif") as before, rasterio.open("out/a.tif") as after:
        assert (after.crs, after.transform) == (before.crs, before.transform) and after.crs.to_epsg() == 25832
        assert np.array_equal(after.read(), before.read()) and distance(tifffile.imread("out/a.tif"), photo()) == 0
    assert "place on the map" in translate("--format", "png", "--overwrite").stderr


def test_no_data_marks_the_same_pixels_afterwards(network):
    pixels = photo()
    pixels[:, :5] = (value := int(np.median(foreign.run(network, pixels))))
    tiff("a.tif", pixels, extratags=[(42113, "s", 0, str(value), True)])
    translate()
    with tifffile.TiffFile("out/a.tif") as file:
        result = file.asarray()
        assert file.pages.first.nodata == value and (result[:, :5] == value).all() and (result[:, 5:] != value).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_premultiplied_alpha_is_restyled_by_its_true_colours(network, dtype):
    white = np.iinfo(dtype).max
    cover, colours = np.resize([1, 0.6], (24, 32, 1)), photo() // 5 * 5
    tiff("a.tif", (np.dstack([colours / 255 * cover, cover]) * white).round().astype(dtype), extrasamples=[1])
    translate()
    with tifffile.TiffFile("out/a.tif") as file:
        assert file.pages.first.extrasamples == (1,)
        assert distance(file.asarray()[..., :3] / cover * (255 / white), foreign.run(network, colours)) <= 2


def test_a_mask_page_is_kept_and_overviews_are_passed_over(pass_through):
    valid = photo(channels=1) > 128
    with tifffile.TiffWriter(write("src/a.tif", b"")) as file:
        for step, reduced in (1, 0), (2, 1):
            file.write(photo()[::step, ::step], subfiletype=reduced, metadata=None)
            file.write(valid[::step, ::step], photometric="mask", subfiletype=4 + reduced, metadata=None)
    translate()
    with tifffile.TiffFile("out/a.tif") as file:
        image, mask = file.pages
        assert distance(image.asarray(), photo()) == 0 and mask.is_mask and np.array_equal(mask.asarray(), valid)


@pytest.mark.parametrize("pixels", [photo(), photo().astype(np.uint16) * 257])
def test_three_unnamed_bands_are_colours(pass_through, pixels):
    tiff("a.tif", pixels, photometric="minisblack", planarconfig="contig")
    tiff("b.tif", np.moveaxis(pixels, 2, 0), photometric="minisblack", planarconfig="separate")
    tiff("infrared.tif", four := np.dstack([pixels, pixels[::-1, :, 0]]), extrasamples=[0])
    translate()
    assert distance(tifffile.imread("out/a.tif"), pixels) == distance(tifffile.imread("out/b.tif"), pixels) == 0
    with tifffile.TiffFile("out/infrared.tif") as file:
        assert distance(file.asarray(), four) == 0 and file.pages.first.extrasamples == (0,)


def test_errors_blame_what_is_wrong(network):
    tiff("bands.tif", np.zeros((8, 8, 5), np.uint16), photometric="minisblack", planarconfig="contig")
    tiff("signed.tif", np.zeros((8, 8, 3), np.complex64))
    write("src/deep.jpg", imagecodecs.jpeg8_encode(photo().astype(np.uint16) * 16, 90, bitspersample=12))
    bands, deep, signed = (record["error"] for record in records(translate("--json", status=1)))
    assert "it has 5 bands" in bands and "more than 8 bits" in deep and "complex64 values" in signed


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u4", "i8", "f4"])
def test_a_label_map_may_have_any_type(dtype):
    labels = np.arange(20).reshape(4, 5)
    tiff("a.tif", labels.astype(dtype), photometric="minisblack")
    assert distance(decode(Path("src/a.tif").read_bytes(), palette_indices=True).pixels, labels) == 0


@pytest.mark.parametrize("white", [255, 1023, 16383])
def test_fewer_bits_in_a_16_bit_file_need_their_range(network, white):
    tiff("a.tif", (photo() * (white / 255)).round().astype(np.uint16))
    model = ROOT / "tests/formats/run-v1/m.safetensors"
    for result in translate(status=1), cyca("predict", "--src", "src", "--ckpt", model, status=1):
        assert f"--range 0:{white} " in result.stderr
    translate("--range", f"0:{white}")
    assert distance((tifffile.imread("out/a.tif") * (255 / white)).round(), foreign.run(network, photo())) <= 1


def test_pillows_pixel_limit_is_not_ours(monkeypatch):
    paths = save("a.jpg"), save("a.webp")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert [read_image(path).pixels.shape for path in paths] == [(24, 32, 3)] * 2 and Image.MAX_IMAGE_PIXELS == 10


def test_pillow_warns_the_calling_program_of_its_own_files_alone():
    save("a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0cut short")
    script = """
import sys, cyca, PIL.Image
cyca.info("a.jpg")
print("mine:", file=sys.stderr)
PIL.Image.open("a.jpg").getexif()
"""
    ours, _, theirs = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stderr.partition("mine:")
    assert not ours and "Corrupt EXIF" in theirs
