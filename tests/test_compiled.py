"""The compiled kernels against plain PyTorch, on odd sizes."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cyca.models.compiled import colours
from cyca.models.generators import GeneratorShape, build_generator
from cyca.models.ops import Layer, PlainOps
from cyca.translation.runtime.convolutions import backend_for
from cyca.translation.runtime.features import Features
from cyca.translation.runtime.fused import FusedOps
from cyca.translation.runtime.kernels import cpu, plain
from cyca.translation.runtime.routes import Route

GEOMETRIES = [
    *({"kernel": kernel, "reflect": reflect} for kernel in (1, 3, 7) for reflect in (False, True)),
    *({"kernel": kernel, "transposed": True} for kernel in (3, 4)),
    {"kernel": 3, "stride": 2},
    {"kernel": 4, "stride": 2},
    {"kernel": 6, "stride": 4, "reflect": True},
    {"kernel": 3, "stride": 2, "reflect": True, "groups": None},
]
CHANNELS = st.sampled_from([1, 3, 16, 21, 40])
ERRORS = {"float32": 1e-4, "int16": 1e-2}


def route(precision):
    compiled = Route(torch.device("cpu"), precision, cpu, compiled=True)
    vars(compiled)["dtype"] = torch.float32  # int16 is tested even where it is not offered
    return compiled


def random_map(shape, slope):
    """As `Features`, and its values in NCHW."""
    x, affine = torch.randn(shape), torch.randn(shape[0], 2, shape[3])
    values = torch.nn.functional.leaky_relu(x * affine[:, None, None, 0] + affine[:, None, None, 1], slope)
    return Features(shape, Features.of(x).rows, affine, slope), values.permute(0, 3, 1, 2)


def random_input(kind, shape, ops):
    """The parts that a layer reads, and their plain counterparts."""
    count, height, width, channels = shape
    (x, plain_x), (y, plain_y) = random_map(shape, 0.2), random_map(shape, 1.0)
    half, plain_half = random_map((count, height // 2, width // 2, channels), 0.0)
    return {
        "stored": ([Features.of(plain_x.permute(0, 2, 3, 1))], [plain_x]),
        "activated": ([x], [plain_x]),
        "sum": ([ops.add(x, y)], [plain_x + plain_y]),
        "joined": ([ops.upsample(half), x], [PlainOps().upsample(plain_half), plain_x]),
    }[kind]


def random_layer(inputs, outputs, geometry):
    depthwise = "groups" in geometry
    layer = Layer(inputs, inputs if depthwise else outputs, **geometry | {"groups": inputs if depthwise else 1})
    layer.weight.requires_grad_(False).normal_()
    return layer


def assert_near(found, expected, error):
    assert found.shape == expected.shape and (found - expected).abs().max() <= error * expected.abs().max()


@settings(max_examples=200)
@given(
    geometry=st.sampled_from(GEOMETRIES),
    shape=st.tuples(st.integers(1, 2), st.integers(4, 31), st.integers(4, 67), CHANNELS),
    outputs=CHANNELS,
    kind=st.sampled_from(["stored", "activated", "sum", "joined"]),
    precision=st.sampled_from(list(ERRORS)),
    band=st.tuples(st.floats(0, 0.99), st.integers(1, 9)),
)
def test_convolutions_match_plain_ones(geometry, shape, outputs, kind, precision, band):
    torch.manual_seed(0)
    if kind == "joined":
        shape = shape[0], shape[1] // 2 * 2, shape[2] // 2 * 2, shape[3]
    ops = FusedOps(build_generator(GeneratorShape(width=1, depth=0)), route(precision))
    parts, values = random_input(kind, shape, ops)
    layer = random_layer(len(parts) * shape[3], outputs, geometry)
    expected, lazy = PlainOps().conv(layer, *values).permute(0, 2, 3, 1), backend_for(layer, ops.route)(*parts)
    y, moments = lazy.measured(0, lazy.shape[1])
    assert_near(y, expected, ERRORS[precision])
    assert_near(moments[:, 0, :2], torch.stack([y.mean((1, 2)), y.var((1, 2), correction=0)], 1), 1e-5)
    if kind == "sum":
        assert_near(parts[0].rows(0, shape[1]), values[0].permute(0, 2, 3, 1), 1e-6)
    start = int(band[0] * lazy.shape[1])
    stop = min(start + band[1], lazy.shape[1])
    y[:, start:stop] = lazy.rows(start, stop)
    assert_near(y, expected, ERRORS[precision])


@pytest.mark.parametrize("geometry", [{"kernel": 3, "reflect": True}, {"kernel": 7, "reflect": True}], ids=str)
@pytest.mark.parametrize("value", [0.0, 1e-6, 1e6])
def test_integer_sums_hold_when_every_product_has_one_sign(geometry, value):
    layer, x = random_layer(64, 32, geometry), torch.full((1, 9, 9, 64), value)
    layer.weight.fill_(1)
    y = backend_for(layer, route("int16"))(Features.of(x)).rows(0, 9)
    torch.testing.assert_close(y, torch.full_like(y, value * layer.weight[0].numel()), rtol=1e-2, atol=0)


@pytest.mark.parametrize("geometry", [GEOMETRIES[index] for index in (2, 5, 6, 11)], ids=str)
def test_threads_change_nothing(geometry, request):
    layer, x = random_layer(21, 40, geometry), random_map((2, 41, 53, 21), 0.0)[0]
    lazy, results = backend_for(layer, route("int16"))(x), []
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    for threads in 1, 3:
        torch.set_num_threads(threads)
        results.append(lazy.measured(0, lazy.shape[1]))
    assert all(one.equal(other) for one, other in zip(*results, strict=True))


@given(
    channels=st.tuples(st.sampled_from([1, 3]), st.sampled_from([1, 3])),
    cells=st.tuples(st.integers(2, 12), st.sampled_from([2, 7, 65])),
    factor=st.sampled_from([4, 12]),
)
@settings(max_examples=12)
def test_repainting_has_no_seams_between_tiles(channels, cells, factor):
    torch.manual_seed(0)
    x = torch.rand(2, channels[0], cells[0] * factor, cells[1] * factor) * 2 - 1
    coefficients = torch.randn(2, *cells, (channels[0] + 2) * channels[1] + 2) / 5
    places = ((torch.arange(2, x.shape[2]) + 0.5) / factor - 0.5).clamp(0, cells[0] - 1)
    arguments = x, 2, coefficients, places, channels[1], 0.9
    torch.testing.assert_close(colours.repaint(*arguments), plain.repaint(*arguments), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "levels"), [(torch.uint8, (0, 255)), (torch.uint16, (100, 60_000))])
@pytest.mark.parametrize(("channels", "beyond"), [(1, []), (3, []), (3, [35, 34, 0])])
def test_pixels_go_in_and_out_as_on_the_plain_path(dtype, levels, channels, beyond):
    torch.manual_seed(0)
    pixels = torch.randint(*levels, (2, 37, 9, channels)).to(dtype).transpose(1, 2)
    for centre in 127.5, torch.rand(2, 1, 1, channels):
        arguments = pixels, torch.tensor(beyond, dtype=torch.int64), centre, 1 / 128
        assert cpu.from_pixels(*arguments).equal(plain.from_pixels(*arguments))
    y, outs = torch.randint(-8, 9, (2, 5, 40, channels)) / 8, torch.zeros(2, *pixels.shape, dtype=dtype)
    for kernels, out in zip((cpu, plain), outs, strict=True):
        kernels.to_pixels(y, levels, out, 3)
    assert outs[0].int().equal(outs[1].int())
