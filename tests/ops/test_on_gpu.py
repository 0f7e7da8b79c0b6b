"""What only shows on a GPU: mixed devices, scratch, compiling, and tensors past 2^32 elements."""

import inspect
import math

import numpy as np
import pytest

import vlnn
from tests.cuda.conftest import any_gpu, dry  # noqa: F401
from tests.ops.catalogue import CALLS
from tests.ops.helpers import each
from vlnn.ops.data import get_backend

HUGE = (208, 208, 64, 1552)
assert math.prod(HUGE) > 2**32


def unfilled(shape):
    tensor = get_backend(True).empty((shape[3], *shape[:3]), np.float32)
    return tensor.transpose(1, 2, 3, 0)


def labels(x):
    return np.full(x.shape[3], 64)


def regions(x):
    return np.array([[n + 1, 3, 5, 208, 208] for n in range(x.shape[3])]).T


def grid(x):
    points = np.random.default_rng(0).uniform(-1, 1, (2, 9, 9, 1)).astype(np.float32)
    return vlnn.gpuArray(points.repeat(x.shape[3], 3))


def through(op, *args, **options):
    """The derivative of x, with the op's own output for dzdy."""

    def derivative(x):
        given = [arg(x) if callable(arg) else arg for arg in args]
        result = op(x, *given, op(x, *given, **options), **options)
        return result[0] if isinstance(result, (tuple, list)) else result

    return derivative


# The ops that run on portable kernels. Each treats the images of a batch independently.
PASSES = {
    "subsample": through(vlnn.vl_nnconv, None, None),
    "sigmoid": through(vlnn.vl_nnsigmoid),
    "dropout": lambda x: vlnn.vl_nndropout(x, vlnn.vl_nndropout(x, rate=0), mask=x),
    "crop": through(vlnn.vl_nncrop, [1, 0, 0, 0]),
    "concat": lambda x: vlnn.vl_nnconcat([x], 3, vlnn.vl_nnconcat([x]))[0],
    "noffset": through(vlnn.vl_nnnoffset, [0.1, 0.5]),
    "spnorm": through(vlnn.vl_nnspnorm, [3, 2, 0.5, 0.75]),
    "normalizelp": lambda x: vlnn.vl_nnnormalizelp(x, vlnn.vl_nnnormalizelp(x, p=1)),
    "normalizelp-spatial": lambda x: vlnn.vl_nnnormalizelp(x, x, spatial=True),
    "roipool": through(vlnn.vl_nnroipool, regions, subdivisions=7),
    "sampler": through(vlnn.vl_nnbilinearsampler, grid),
    "pdist": lambda x: vlnn.vl_nnpdist(x, 0.5, 2, vlnn.vl_nnpdist(x, 0.5, 2))[0],
    "softmaxlog": lambda x: vlnn.vl_nnloss(x, labels(x), 1),
    "hinge": lambda x: vlnn.vl_nnloss(x, vlnn.vl_taccum(0, x, 1, -1), 1, loss="hinge"),
}


def test_mixed_devices_are_refused_with_both_named(any_gpu):  # noqa: F811
    x = np.ones((2, 2), np.float32)
    with pytest.raises(vlnn.DeviceError, match=r"x is float32 on the GPU.* bank is .* on the CPU"):
        vlnn.vl_nnconv(vlnn.gpuArray(x), x)
    with pytest.raises(vlnn.DeviceError, match=r"x is float32 on the CPU.* dzdy is .* on the GPU"):
        vlnn.vl_nnrelu(x, vlnn.gpuArray(x))


def test_a_mistake_is_refused_before_any_launch(dry):  # noqa: F811
    with dry.dry_gpu() as driver:
        x, g = unfilled((8, 8, 3, 2)).transpose(1, 0, 2, 3), unfilled((4, 1, 1, 1))
        with pytest.raises(vlnn.ShapeError, match=r"4 elements .* for 3 channels"):
            vlnn.vl_nnbnorm(x, g, g)
        with pytest.raises(vlnn.LabelError):
            vlnn.vl_nnloss(x, [1, 4])
        assert not driver.launches


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("workspace", [0, 1 << 20])
def test_scratch_stays_within_the_workspace_and_nothing_visits_the_host(
    dry,  # noqa: F811
    name,
    workspace,
):
    with dry.dry_gpu() as driver, vlnn.configure(workspace=workspace):
        x = unfilled((208, 208, 64, 16))
        driver.download = None
        results = {"pdist": 2 + 1 / 64, "roipool": 1.002, "sampler": 1.003}.get(name, 2)
        PASSES[name](x)
        assert vlnn.gpu_memory().peak <= (1 + results) * x.nbytes + workspace + 4096


@pytest.mark.slow
def test_every_portable_kernel_compiles_for_the_gpu(dry):  # noqa: F811
    with dry.dry_gpu() as driver:
        for call in CALLS.values():
            single = call.cast(np.float32)
            single.run(vlnn.gpuArray, np.ones(single.run(vlnn.gpuArray)[0].shape, np.float32))
        x = unfilled((208, 208, 64, 2))
        for run in PASSES.values():
            run(x)
        vlnn.vl_nnloss(x, unfilled((208, 208, 1, 2)))
        column = unfilled((64, 1, 1, 1))
        vlnn.ops.sums.scale(x, column.reshape(1, 1, 64))
        vlnn.ops.bnorm.check_sigmas(unfilled((64, 2, 1, 1)))
    ours = {
        launch.kernel: launch.signature
        for launch in driver.launches
        if launch.kernel.body.__module__.startswith("vlnn.kernels.")
    }
    bodies = {kernel.body for kernel in ours}
    assert bodies == kernels_beside(bodies)
    for kernel, signature in ours.items():
        dry.compile_checked(kernel, signature, dry.H100.capability)


def kernels_beside(bodies):
    """All the kernels in the modules of these."""
    members = [member for body in bodies for member in body.__globals__.values()]
    functions = filter(inspect.isfunction, members)
    return {function for function in functions if "span" in inspect.signature(function).parameters}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("name", PASSES)
def test_the_last_image_past_2_to_the_32_is_right(name):
    memory = vlnn.gpu_memory(empty_pool=True)
    if memory.free < 3.1 * 4 * math.prod(HUGE):
        pytest.skip("needs 50 GiB of GPU memory")
    pair = np.random.default_rng(0).standard_normal((*HUGE[:3], 2), np.float32)
    x, small = unfilled(HUGE), vlnn.gpuArray(pair)
    x[...] = small[..., :1]
    x[..., -1] = small[..., 1]
    result = PASSES[name](x)
    got = each(vlnn.gather, [result[..., 0], result[..., -1]])
    want = vlnn.gather(PASSES[name](small))
    np.testing.assert_allclose(np.stack(got, 3), want, rtol=0, atol=1e-5 * np.abs(want).max())
