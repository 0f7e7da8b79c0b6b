"""Every convolution kernel against float64, whichever one the planner would have picked."""

import contextlib
import functools
import itertools

import numpy as np
import pytest

import vlnn
from tests.cuda.ops.conv import cases
from tests.cuda.ops.conv.cases import CASES, DIRECTIONS, relative_error
from tests.devices import gpu_kind
from vlnn.base.geometry import NO_EPILOGUE, Epilogue

if not gpu_kind():
    pytest.skip("needs a GPU, or the simulator", allow_module_level=True)

from vlnn.cuda import backend
from vlnn.cuda.forcing import METHODS, forcing
from vlnn.cuda.ops.conv import execute, launches, plan
from vlnn.cuda.ops.conv.gemm import gemms, multi_pixel_gemms

LIMITS = {np.float32: 1e-6, np.float64: 1e-14}
TENSOR_METHODS = ["wgmma", "mma"]


@pytest.fixture(autouse=True)
def on_a_card_with_the_method(request):
    method = request.getfixturevalue("method") if "method" in request.fixturenames else None
    best = plan.tensor_method(vlnn.gpuDevice())
    if method in TENSOR_METHODS and method not in (best, best and "mma"):
        pytest.skip(f"this card has no {method}")


def compute(g, direction, x, f, dy, epilogue=NO_EPILOGUE):
    x, f, dy = map(backend.from_host, (x, f, dy))
    if direction == "wgrad":
        return vlnn.gather(backend.conv_backward_filters(g, x, dy))
    if direction == "dgrad":
        return vlnn.gather(backend.conv_backward_data(g, dy, f, epilogue))
    return vlnn.gather(backend.conv_forward(g, x, f, epilogue))


@functools.cache
def problem_for(name, dtype):
    arrays = cases.operands(CASES[name], dtype)
    return arrays, cases.expected(CASES[name], *arrays)


@pytest.fixture
def use():
    with contextlib.ExitStack() as stack:
        yield lambda method: stack.enter_context(forcing(method))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("method", "dtype"),
    [(method, np.float32) for method in METHODS] + [("tiled", np.float64), ("direct", np.float64)],
)
def test_each_method(use, method, dtype, name):
    use(method)
    arrays, want = problem_for(name, dtype)
    errors = {d: relative_error(compute(CASES[name], d, *arrays), want[d]) for d in DIRECTIONS}
    assert all(error < LIMITS[dtype] for error in errors.values()), errors


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("method", TENSOR_METHODS)
def test_tf32_has_the_error_of_eleven_bits(use, method, name):
    use(method)
    arrays, want = problem_for(name, np.float32)
    with vlnn.configure(precision="tf32"):
        errors = [relative_error(compute(CASES[name], d, *arrays), want[d]) for d in DIRECTIONS]
    assert all(1e-4 < error < 5e-4 for error in errors), errors


def with_opposite_scales(g, direction, a, b):
    def alternating(count):
        return np.float32(2.0**30) ** np.resize(np.float32([1, -1]), count)

    if direction == "fprop":
        scales = alternating(g.channels // g.groups)
        return a * np.tile(scales, g.groups), b / scales
    scales = alternating(len(b))[:, None, None, None]
    return a * (scales.ravel() if direction == "dgrad" else scales), b / scales


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("workspace", [1 << 18, 1 << 20, 1 << 28])
@pytest.mark.parametrize("name", ["steps reordered by tap", "odd everywhere", "groups"])
@pytest.mark.parametrize("method", TENSOR_METHODS)
def test_every_plan_that_the_planner_weighs(method, name, workspace, direction):
    """Each tile, either operand packed, and with splits, passes and bands.

    Opposite scales on the two operands leave the result as it is, and make it be recomputed.
    """
    g, ((x, f, dy), want) = CASES[name], problem_for(name, np.float32)
    sources = {"fprop": (x, f), "dgrad": (dy, f), "wgrad": (x, dy)}[direction]
    pairs = [sources, with_opposite_scales(g, direction, *sources)]
    pairs = [tuple(map(backend.from_host, pair)) for pair in pairs]
    target = plan.Target(vlnn.gpuDevice(), 4, "float32", workspace, method)
    products = gemms(g, direction)
    options = [plan.candidates(gemm, direction, target) for gemm in products]
    for turn, (a, b) in itertools.product(range(max(map(len, options))), pairs):
        out = backend.from_host(np.full(want[direction].shape, np.nan, np.float32))
        chosen = [plans[turn % len(plans)] for plans in options]
        for gemm, one in zip(products, chosen, strict=True):
            execute.run(launches.build(gemm, one, target), a, b, out, NO_EPILOGUE)
        assert relative_error(vlnn.gather(out), want[direction]) < 1e-6, chosen


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("tile", plan.TENSOR_TILES["wgmma"] + plan.TF32_TILES, ids=str)
@pytest.mark.parametrize("method", ["wgmma"])
def test_each_tile_of_tf32_operands(method, tile, direction):
    name = "steps reordered by tap"
    g, ((x, f, dy), want) = CASES[name], problem_for(name, np.float32)
    sources = {"fprop": (x, f), "dgrad": (dy, f), "wgrad": (x, dy)}[direction]
    a, b = with_opposite_scales(g, direction, *sources)
    target = plan.Target(vlnn.gpuDevice(), 4, "tf32", 1 << 28, method)
    (gemm,) = gemms(g, direction)
    plans = [one for one in plan.candidates(gemm, direction, target) if one.tile[:2] == tile]
    assert {one.scaling for one in plans} == {"never"}
    for one in plans:
        found = run_plan(gemm, one, target, a, b, want[direction].shape)
        assert 1e-4 < relative_error(found, want[direction]) < 5e-4, one


def run_plan(gemm, chosen, target, a, b, shape):
    out = backend.from_host(np.full(shape, 1e30, np.float32))
    operands = map(backend.from_host, (a, b))
    execute.run(launches.build(gemm, chosen, target), *operands, out, NO_EPILOGUE)
    return vlnn.gather(out)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "scaling"), [("wgmma", "each step"), ("wgmma", "once"), ("mma", "each step")]
)
def test_each_image_and_filter_keeps_its_own_accuracy(method, scaling):
    g = cases.geometry((20, 20, 256, 3), (3, 3, 256, 96), pad=1)
    x, f, dy = cases.operands(g, np.float32)
    x *= np.float32([1e-18, 1, 1e18])[:, None, None, None]
    f *= np.logspace(-12, 12, 96, dtype=np.float32)[:, None, None, None]
    f[np.arange(96), :, np.arange(96) % 3, 2 * np.arange(96) + 64] *= 300  # in a few steps only
    want = cases.expected(g, x, f, dy)["fprop"]
    target = plan.Target(vlnn.gpuDevice(), 4, "float32", 1 << 28, method)
    (gemm,) = gemms(g, "fprop")
    plans = plan.candidates(gemm, "fprop", target)
    plans = [one for one in plans if one.tile[:2] == (128, 64) and not one.swap_ab]
    assert {one.split_k > 1 for one in plans} == {False, True}
    for chosen in plans:
        got = run_plan(gemm, chosen._replace(scaling=scaling), target, x, f, want.shape)
        errors = np.linalg.norm(got - want, axis=(1, 2)) / np.linalg.norm(want, axis=(1, 2))
        assert errors.max() < 1e-6, chosen


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "precision", "limit"),
    [(method, "float32", 1e-6) for method in METHODS] + [("wgmma", "tf32", 2e-4)],
)
def test_long_sums_of_one_sign_do_not_drift(use, method, precision, limit):
    use(method)
    g = cases.geometry((64, 64, 128, 16), (3, 3, 128, 16))
    arrays = [np.abs(array) for array in cases.operands(g, np.float32)]
    for direction, want in cases.expected(g, *arrays).items():
        with vlnn.configure(precision=precision):
            assert relative_error(compute(g, direction, *arrays), want) < limit, direction


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "precision", "limit"),
    [(method, "float32", 1e-4) for method in METHODS] + [("wgmma", "tf32", 5e-2)],
)
def test_infinities_and_nans_land_where_a_plain_sum_puts_them(use, method, precision, limit):
    use(method)
    g = cases.geometry((21, 21, 32, 2), (3, 3, 32, 48), stride=2)
    x, f, dy = cases.operands(g, np.float32)
    x[0, 4, 4, 3], x[1, 9, 2, 7], x[1, 17, 18, 30] = np.inf, -np.inf, np.nan
    dy[0, 7, 7, 5], dy[1, 1, 8, 40] = -np.inf, np.nan
    for direction, want in cases.expected(g, x, f, dy).items():
        with vlnn.configure(precision=precision):
            got = compute(g, direction, x, f, dy)
        np.testing.assert_allclose(got, want, atol=limit, err_msg=direction)


FEW_COLUMNS = [
    ("fprop", cases.geometry((23, 19, 64, 2), (3, 3, 64, 1), pad=1)),
    ("fprop", cases.geometry((23, 19, 144, 2), (3, 5, 72, 6), stride=(2, 1), pad=1)),
    ("dgrad", cases.geometry((23, 19, 3, 2), (3, 3, 3, 64), pad=1)),
    ("dgrad", cases.geometry((35, 31, 3, 2), (11, 11, 3, 96), stride=4)),
    ("dgrad", cases.geometry((35, 31, 3, 2), (11, 11, 3, 64), stride=4, pad=(1, 0, 2, 0))),
    ("wgrad", cases.geometry((24, 20, 64, 2), (3, 3, 64, 3), pad=1)),
    ("wgrad", cases.geometry((24, 20, 3, 2), (7, 7, 3, 16), stride=2, pad=3)),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("direction", "g"), FEW_COLUMNS)
@pytest.mark.parametrize("method", TENSOR_METHODS)
def test_pixels_that_share_a_patch_do_not_share_their_infinities(method, direction, g):
    x, f, dy = cases.operands(g, np.float32)
    x[0, 4, 4, 2], x[1, -1, -1, 0], x[1, 17, 8, 1] = np.inf, -np.inf, np.nan
    if direction == "dgrad":
        dy[0, 3, 3, 0], dy[1, -1, -1, 5] = -np.inf, np.nan
    want = cases.expected(g, x, f, dy)[direction]
    sources = {"fprop": (x, f), "dgrad": (dy, f), "wgrad": (x, dy)}[direction]
    target = plan.Target(vlnn.gpuDevice(), 4, "float32", 1 << 28, method)
    products = multi_pixel_gemms(g, direction, (32, 64))
    assert products
    for gemm in products:
        plans = plan.candidates(gemm, direction, target)
        for chosen in (min(plans), max(plans, key=lambda one: one.split_k)):
            got = run_plan(gemm, chosen, target, *sources, want.shape)
            np.testing.assert_allclose(got, want, atol=1e-4, err_msg=str(chosen))


def random_epilogue(shape, dtype, leak):
    rng, channels = np.random.default_rng(1), shape[-1]
    arrays = [rng.standard_normal(channels) for _ in range(3)]
    arrays += [rng.uniform(0.5, 2, (channels, 2)), rng.standard_normal(shape)]
    return Epilogue(*(backend.from_host(array.astype(dtype)) for array in arrays), leak)


def check_fusion(g, dtype):
    arrays = cases.operands(g, dtype)
    for direction, shape in (("fprop", g.output_shape), ("dgrad", g.input_shape)):
        plain = backend.from_host(compute(g, direction, *arrays))
        out_size = random_epilogue(shape, dtype, 0.1)
        for epilogue in (
            out_size,
            Epilogue(out_size.bias, leak=0.0),
            Epilogue(residual=out_size.residual),
        ):
            want = vlnn.gather(backend.apply_epilogue(plain, epilogue))
            np.testing.assert_array_equal(compute(g, direction, *arrays, epilogue), want)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("method", METHODS)
def test_a_fused_epilogue_gives_the_same_bits(use, method, name):
    use(method)
    check_fusion(CASES[name], np.float32)


SMALL = [
    cases.geometry((5, 4, 6, 2), (3, 2, 3, 4), stride=(2, 1), pad=(1, 0, 1, 1)),
    cases.geometry((5, 5, 3, 1), (1, 2, 3, 9), stride=2, dilate=2),
]


@pytest.mark.parametrize("g", SMALL)
@pytest.mark.parametrize("workspace", [0, 1 << 20])
@pytest.mark.parametrize("method", ["tiled", "direct"])
def test_the_portable_kernels_on_shapes_that_the_simulator_can_take(use, method, workspace, g):
    use(method)
    arrays = cases.operands(g, np.float64)
    with vlnn.configure(workspace=workspace):
        for direction, want in cases.expected(g, *arrays).items():
            assert relative_error(compute(g, direction, *arrays), want) < 1e-14


DEPTHWISE = [
    cases.geometry((5, 6, 4, 2), (3, 2, 1, 4), pad=(1, 0, 2, 1), dilate=(1, 2)),
    cases.geometry((9, 7, 3, 1), (4, 3, 1, 3), stride=(2, 3), pad=1, dilate=(2, 1)),
]


@pytest.mark.parametrize("g", DEPTHWISE)
@pytest.mark.parametrize("dtype", LIMITS)
def test_the_depthwise_kernel(g, dtype):
    arrays = cases.operands(g, dtype)
    for direction, want in cases.expected(g, *arrays).items():
        assert relative_error(compute(g, direction, *arrays), want) < LIMITS[dtype]


@pytest.mark.parametrize("g", SMALL + DEPTHWISE)
def test_a_fused_epilogue_in_float64(g):
    check_fusion(g, np.float64)


def spread_operands(g, spread, kind):
    """x, filters and dy whose values along K differ in scale, in every direction."""
    x, f, dy = cases.operands(g, np.float64)
    rng = np.random.default_rng(1)

    def scales(count):
        return rng.permutation(np.geomspace(spread**-0.5, spread**0.5, count))

    depths, filters, columns = scales(f.shape[-1]), scales(g.filters), scales(g.width)[:, None]
    channels = np.tile(depths, g.groups)
    if kind == "channels":
        x, f, dy = x * channels, f / depths * filters[:, None, None, None], dy / filters
    elif kind == "pixels":
        x, dy = x * columns, dy / columns
    elif kind == "constant":  # rounding errors do not cancel
        x, f, dy = (x * 0 + 1) * channels, (f * 0 + 1) / depths, dy * 0 + 1
    elif kind == "masked":  # the huge pixels have no derivative
        x, dy = x * columns, dy * (columns < 1)
    else:  # zeros pick the small values out
        x, dy = x * channels * (rng.random(x.shape) < 0.2), dy * filters
        f *= rng.random(f.shape) < 0.02
    return [array.astype(np.float32) for array in (x, f, dy)]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["channels", "pixels", "constant", "masked", "sparse"])
@pytest.mark.parametrize(("precision", "limit"), [("float32", 1e-5), ("tf32", 2e-3)])
@pytest.mark.parametrize("method", TENSOR_METHODS)
def test_every_result_is_accurate_however_the_scales_differ(use, method, precision, limit, kind):
    """The error of a float32 sum is small beside the sum of its products' magnitudes."""
    use(method)
    g = cases.geometry((13, 11, 128, 3), (3, 3, 128, 136), pad=1)
    for spread in 1e4, 1e7, 1e9, 1e12, 1e20, 1e36:
        arrays = spread_operands(g, spread, kind)
        want, size = cases.expected(g, *arrays), cases.expected(g, *map(np.abs, arrays))
        for direction in DIRECTIONS:
            with vlnn.configure(precision=precision):
                error = np.abs(compute(g, direction, *arrays) - want[direction])
            ordinary = (size[direction] > 1e-30) & (size[direction] < 1e36)
            assert (error <= limit * size[direction])[ordinary].all(), (spread, direction)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["channels", "sparse"])
@pytest.mark.parametrize(("direction", "g"), [case for case in FEW_COLUMNS if case[0] != "wgrad"])
@pytest.mark.parametrize("method", TENSOR_METHODS)
def test_blocks_of_pixels_are_accurate_up_to_the_edge_of_the_image(method, direction, g, kind):
    arrays = x, f, dy = spread_operands(g, 1e12, kind)
    want = cases.expected(g, *arrays)[direction]
    size = cases.expected(g, *map(np.abs, arrays))[direction]
    target = plan.Target(vlnn.gpuDevice(), 4, "float32", 1 << 28, method)
    products = multi_pixel_gemms(g, direction, (32, 64, 128))
    assert products
    for gemm in products:
        plans = plan.candidates(gemm, direction, target)
        for chosen in (min(plans), max(plans, key=lambda one: one.split_k)):
            got = run_plan(gemm, chosen, target, x if direction == "fprop" else dy, f, want.shape)
            assert (np.abs(got - want) <= 1e-5 * size).all(), chosen


REUSING = [
    cases.geometry((13, 22, 128, 3), (3, 3, 128, 192), pad=1),
    cases.geometry((19, 12, 128, 4), (2, 5, 64, 128), stride=(2, 1), pad=(0, 1, 3, 1)),
]


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(128, 32), (192, 64), (128, 128)], ids=str)
@pytest.mark.parametrize("scaling", ["each step", "once", "never"])
@pytest.mark.parametrize("method", ["wgmma"])
def test_reusing_a_row_changes_no_bit(monkeypatch, method, scaling, tile):
    """With slices of K that begin at any tap, and values that underflow or are not finite."""
    limits = vlnn.gpuDevice()._replace(multiprocessors=3)
    target = plan.Target(limits, 4, "tf32" if scaling == "never" else "float32", 1 << 28, method)
    for g, kind, direction in itertools.product(REUSING, ["pixels", "sparse"], DIRECTIONS[:2]):
        x, f, dy = spread_operands(g, 1e9, kind)
        x[0, 4, 0, 3], dy[1, 2, -1, 5] = np.inf, np.nan
        a, shape = (x, g.output_shape) if direction == "fprop" else (dy, g.input_shape)
        (gemm,) = gemms(g, direction)
        for one in plan.candidates(gemm, direction, target._replace(limits=vlnn.gpuDevice())):
            if one.tile[:2] == tile and not one.swap_ab:
                chosen = one._replace(scaling=scaling)
                planned = launches.build(gemm, chosen, target).launches
                assert any(launch.kernel.variant[-1:] == (True,) for launch in planned)
                with monkeypatch.context() as patch:
                    patch.setattr(launches, "reusing_taps", lambda _: 1)
                    want = run_plan(gemm, chosen, target, a, f, shape)
                np.testing.assert_array_equal(run_plan(gemm, chosen, target, a, f, shape), want)
