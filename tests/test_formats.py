"""File formats beyond the usual five, and kinds of TIFF."""

import io
from pathlib import Path

import foreign
import imagecodecs
import numpy as np
import pytest
from helpers import cyca, distance, files, photo, records, save, write
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from cyca import CycaError
from cyca.data.images import Picture, decode, encode, losses_in, read_picture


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
        assert distance(read_picture("a.avif").pixels, np.asarray(ImageOps.exif_transpose(image))) <= 3


def test_videos_and_animations_are_named_with_the_remedy(network):
    save("src/good.png")
    write("src/clip.MP4", b"\0\0\0\x18ftypmp42")
    for name in "moving.gif", "moving.avif":
        save(f"src/{name}", save_all=True, append_images=[Image.fromarray(photo(seed=1))])
    errors = {Path(record["src"]).name: record.get("error") for record in records(translate("--json", status=1))}
    assert "ffmpeg" in errors["clip.MP4"] and "animation" in errors["moving.gif"] == errors["moving.avif"]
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
    picture = Picture(planes[..., :channels].copy(), alpha=alpha)
    back = decode(encode(picture, kind))
    assert distance(back.planes(), picture.planes()) <= (8 if "four lowest bits" in losses_in(picture, kind) else 0)


@given(st.sampled_from(["gif", "avif", "jpeg2000", "jpegxl", "netpbm"]), st.integers(0, 150), st.integers(0, 255))
def test_a_damaged_byte_in_a_rarer_format_gives_a_picture_or_a_clear_error(kind, position, value):
    data = bytearray(encode(Picture(photo(8, 8)), kind))
    data[position] = value
    try:
        assert decode(bytes(data)).pixels.shape[2] in (1, 3)
    except CycaError as error:
        assert str(error).endswith(".")
