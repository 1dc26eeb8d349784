"""Images as people hold them."""

import struct
import zlib
from pathlib import Path

import foreign
import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import cyca, distance, files, load, photo, records, save, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from cyca import CycaError
from cyca.io.images import Image as Decoded
from cyca.io.images import decode, encode, read_image


def translate(*more, ckpt="g.pth", **options):
    return cyca("translate", "--src", "src", "--ckpt", ckpt, "--out", "out", "--precision", "float32", *more, **options)


@pytest.mark.parametrize("tiling", [(), ("--tile", 32)])
def test_every_size_comes_back_unshifted(pass_through, tiling):
    sizes = [(300, 500), (256, 256), (131, 250), (1, 1), (2, 3), (5, 201), (201, 1)]
    for height, width in sizes:
        save(f"src/{height}x{width}.png", photo(height, width))
    translate(*tiling)
    for name in files("src"):
        assert distance(load(f"out/{name}"), load(f"src/{name}")) == 0


@pytest.mark.parametrize("size", [(1, 1), (3, 7), (9, 8), (33, 50)])
def test_odd_and_tiny_sizes_match_the_network(network, size):
    save("src/a.png", photo(*size))
    translate()
    if size == (1, 1):  # instance norm of one colour is 0/0, so only the shape is defined
        assert load("out/a.png").shape == (1, 1, 3)
    else:
        assert distance(load("out/a.png"), foreign.run(network, photo(*size))) <= 1


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("a.PNG", {}, 0),
        ("a b.Tif", {"compression": "tiff_lzw"}, 0),
        ("снимок 写真.bmp", {}, 0),
        ("a.webp", {"lossless": True}, 0),
        ("a.webp", {"quality": 90}, 4),
        ("a.JPEG", {"quality": 90}, 2),
        ("a.tiff", {"compression": "jpeg"}, 0),
        ("really-png.jpg", {"format": "png"}, 0),
        ("no-extension", {"format": "png"}, 0),
    ],
)
def test_format_and_name_are_kept(pass_through, name, options, tolerance):
    save(f"src/{name}", **options)
    translate()
    assert Image.open(f"out/{name}").format == Image.open(f"src/{name}").format
    assert np.abs(load(f"out/{name}").astype(int) - load(f"src/{name}")).mean() <= tolerance + 0.1 * (
        "compression" in options
    )


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bits_are_kept(pass_through, channels, suffix):
    ramp = np.linspace(0, 65535, 40 * 50 * channels).astype(np.uint16).reshape(40, 50, channels).squeeze()
    Path("src").mkdir()
    if suffix == "png":
        write("src/a.png", imagecodecs.png_encode(ramp))
    else:
        extra = ["unassalpha"] if channels in (2, 4) else None
        tifffile.imwrite(
            "src/a.tif", ramp, photometric="rgb" if channels > 2 else "minisblack", extrasamples=extra, byteorder=">"
        )
    cyca("translate", "--src", "src", "--ckpt", "g.pth" if channels > 2 else "grey.pth", "--out", "out")
    result = imagecodecs.imread(f"out/a.{suffix}")
    assert result.dtype == np.uint16 and distance(result, ramp) == 0


def test_16_bits_are_computed_in_float32_by_default(network):
    deep = photo().astype(np.uint16) * 256 + photo(seed=1)
    write("src/a.png", imagecodecs.png_encode(deep))
    cyca("translate", "--src", "src", "--ckpt", "g.pth", "--out", "out")
    assert distance(imagecodecs.imread("out/a.png"), foreign.run(network, deep)) <= 1


def test_12_bit_data_needs_its_range_and_is_never_clipped(network):
    save("src/a.png", (photo(channels=1) * (4095 / 255)).round().astype(np.uint16))
    assert "--range 0:4095" in translate(status=1).stderr
    assert "leave the range" in translate("--range", "0:1023", status=1).stderr
    cyca("export", "--ckpt", "g.pth", "--range", "0:4095", "--out", "g.safetensors")
    translate(ckpt="g.safetensors")
    expected = foreign.run(network, np.dstack([photo(channels=1)] * 3))
    assert distance((imagecodecs.imread("out/a.png") * (255 / 4095)).round(), expected) <= 1


def test_loss_of_depth_is_announced(pass_through):
    save("src/a.png", photo(channels=1).astype(np.uint16) * 257)
    assert "16-bit" in translate("--format", "bmp", "--quiet", ckpt="grey.pth").stderr
    assert distance(load("out/a.bmp"), photo(channels=1)) == 0


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_turn_is_applied_once(pass_through, orientation, suffix):
    pixels = np.zeros((40, 60, 3), np.uint8)
    pixels[:16, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    save(f"src/a.{suffix}", pixels, exif=exif)
    translate()
    shown = [np.asarray(ImageOps.exif_transpose(Image.open(f"{folder}/a.{suffix}"))) for folder in ("src", "out")]
    assert distance(*shown) < 30
    assert Image.open(f"out/a.{suffix}").getexif().get(0x0112, 1) == 1


@pytest.mark.parametrize("ckpt", ["g.pth", "grey.pth"])
def test_modes_are_read_as_colours(pass_through, ckpt):
    red = Image.new("RGB", (20, 16), (255, 0, 0))
    for name, mode in {
        "rgb.png": "RGB",
        "p.png": "P",
        "p.tif": "P",
        "p.bmp": "P",
        "k.jpg": "CMYK",
        "k.tif": "CMYK",
    }.items():
        save(f"src/red/{name}", red.convert(mode))
    for name, mode in {"l.png": "L", "l.jpg": "L", "1.png": "1", "1.tif": "1"}.items():
        save(f"src/white/{name}", Image.new("L", (20, 16), 255).convert(mode))
    tifffile.imwrite("src/white/inverse.tif", np.zeros((16, 20), np.uint8), photometric="miniswhite")
    tifffile.imwrite(
        "src/red/planar.tif", np.moveaxis(np.asarray(red), 2, 0), photometric="rgb", planarconfig="separate"
    )
    translate(ckpt=ckpt)
    expected = {"red": [255, 0, 0], "white": [255] * 3} if ckpt == "g.pth" else {"red": [76], "white": [255]}
    assert files("out") == files("src")
    for name in files("out"):
        assert distance(load(f"out/{name}"), np.tile(expected[name.split("/")[0]], (16, 20, 1))) <= 2, name


@pytest.mark.parametrize(
    ("name", "mode"), [("a.png", "RGBA"), ("a.png", "LA"), ("a.tif", "RGBA"), ("a.webp", "RGBA"), ("a.png", "P")]
)
def test_alpha_comes_back_unchanged(network, name, mode):
    alpha = np.pad(np.full((16, 24), 255, np.uint8), 4, constant_values=128)
    image = Image.fromarray(np.dstack([photo(), alpha]))
    save(f"src/{name}", image.quantize(64) if mode == "P" else image.convert(mode), lossless=True)
    translate()
    before, after = np.asarray(Image.open(f"src/{name}").convert("RGBA")), load(f"out/{name}")
    assert distance(after[..., 3], before[..., 3]) == 0
    assert distance(after[..., :3], foreign.run(network, before[..., :3])) <= 1


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_resolution_and_colour_profile_are_kept(network, suffix):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    save(f"src/a.{suffix}", dpi=(300, 300), icc_profile=profile)
    translate()
    info = Image.open(f"out/a.{suffix}").info
    assert round(info["dpi"][0]) == 300 and info["icc_profile"] == profile


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "bmp"])
def test_cut_off_image_is_named_and_the_rest_are_done(network, suffix):
    for index in range(10):
        path = save(f"src/{index}.{suffix}", photo(64, 64, seed=index))
    write(path, path.read_bytes()[: path.stat().st_size // 2])
    result = translate("--json", status=1)
    assert f"src/9.{suffix}" in result.stderr and len(files("out")) == 9
    assert [set(record) for record in records(result)] == [{"src", "out"}] * 9 + [{"src", "error"}]


def test_pictures_that_cannot_be_handled_are_errors_by_name(network):
    save("src/good.png")
    for name in "a.dcm", "b.nii.gz", "c.EXR", "d.heic", "empty.png":
        write(f"src/{name}", b"")
    write("src/IM0001", bytes(128) + b"DICM")
    tifffile.imwrite("src/float.tif", np.zeros((8, 8), np.complex64))
    tifffile.imwrite("src/bands.tif", np.zeros((8, 8, 6), np.uint16), photometric="minisblack", planarconfig="contig")
    save("src/pages.tif", save_all=True, append_images=[Image.fromarray(photo(9, 9))])
    for name in "moving.webp", "moving.png":
        save(f"src/{name}", save_all=True, append_images=[Image.fromarray(photo(seed=1))])
    Path("src/dangling.png").symlink_to("nowhere")
    errors = {Path(record["src"]).name: record.get("error") for record in records(translate("--json", status=1))}
    assert files("out") == ["good.png"] and sum(error is not None for error in errors.values()) == 12
    assert "DICOM" in errors["IM0001"] and "multi-page" in errors["pages.tif"] and "complex64" in errors["float.tif"]


def test_image_past_the_limit_is_refused_from_its_header(network):
    data = bytearray(imagecodecs.png_encode(photo()))
    data[16:24] = struct.pack(">II", 40_000, 40_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    write("src/huge.png", bytes(data))
    assert "250 megapixels" in translate(status=1).stderr


def test_interlaced_png():
    pixels = photo(8, 8)
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    body = b"".join(b"\0" + row.tobytes() for y, x, dy, dx in passes for row in pixels[y::dy, x::dx])
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 8, 2, 0, 0, 1), b"IDAT" + zlib.compress(body), b"IEND"]
    write(
        "a.png",
        b"\x89PNG\r\n\x1a\n"
        + b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks),
    )
    assert distance(read_image("a.png").pixels, pixels) == 0


@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from([1, 3]),
    st.booleans(),
    st.sampled_from(["u1", "u2"]),
    st.sampled_from(["png", "tiff"]),
)
def test_lossless_formats_round_trip(height, width, channels, has_alpha, dtype, kind):
    planes = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (height, width, channels + 1), dtype)
    picture = Decoded(planes[..., :-1].copy(), alpha=planes[..., -1:] if has_alpha else None)
    back = decode(encode(picture, kind))
    assert np.array_equal(back.pixels, picture.pixels) and np.array_equal(back.alpha, picture.alpha)


@given(st.sampled_from(["png", "jpeg", "tiff", "webp", "bmp"]), st.integers(0, 150), st.integers(0, 255))
def test_a_damaged_byte_gives_a_picture_or_a_clear_error(kind, position, value):
    data = bytearray(encode(Decoded(photo()), kind))
    data[position] = value
    try:
        assert decode(bytes(data)).pixels.shape[2] in (1, 3)
    except CycaError as error:
        assert str(error).endswith(".")
