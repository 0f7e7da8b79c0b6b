"""The memory-bound kernels against float64, on sizes that pick each of their paths."""

import numpy as np
import pytest

import vlnn
from tests import reference
from tests.devices import gpu_kind
from tests.reference import assert_close
from vlnn import gather, gpuArray
from vlnn.base.geometry import Epilogue
from vlnn.ops.data import channels_last
from vlnn.ops.sums import apply_steps

pytestmark = pytest.mark.usefixtures("any_gpu")
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def cases(small, large):
    """The large cases are beyond the simulator."""
    return [*small, *(pytest.param(case, marks=pytest.mark.gpu) for case in large)]


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


CHANNEL_SHAPES = cases(
    [
        (1, 2, 1, 1),  # fewer rows than threads
        (3, 5, 3, 2),  # no whole vectors
        (7, 11, 8, 2),  # several blocks to a column
        (2, 2, 36, 1),  # a ragged last tile
    ],
    [(1, 1, 4096, 5), (1200, 1201, 3, 1), (640, 480, 1, 3), (29, 31, 200, 9), (14, 14, 1001, 8)],
)


@both_types
@pytest.mark.parametrize("shape", CHANNEL_SHAPES, ids=str)
@pytest.mark.parametrize("workspace", [0, 1 << 20])
def test_batch_normalisation(shape, dtype, workspace):
    x, dy = normal(shape, dtype) + 2, normal(shape, dtype, 1)
    gain, offset = normal((2, shape[2]), dtype, 2)
    arrays = [gpuArray(array) for array in (x, gain, offset)]
    with vlnn.configure(workspace=workspace):
        y, moments = map(gather, vlnn.vl_nnbnorm(*arrays, epsilon=0.1, nargout=2))
        derivatives = vlnn.vl_nnbnorm(*arrays, gpuArray(dy), epsilon=0.1)
    exact = reference.moments(x, 0.1)
    assert_close(moments, exact, dtype)
    assert_close(y, reference.bnorm(x, gain, offset, exact), dtype)
    for got, want in zip(derivatives, reference.bnorm_backward(x, gain, dy, exact), strict=True):
        assert_close(gather(got).reshape(want.shape), want, dtype)


@both_types
@pytest.mark.parametrize("shape", CHANNEL_SHAPES, ids=str)
def test_channel_sums(shape, dtype):
    from vlnn.cuda import backend

    x = normal(shape, dtype) + 1
    sums = backend.channel_sums(gpuArray(x).transpose(3, 0, 1, 2))
    assert_close(gather(sums), np.sum(x, (0, 1, 3), np.longdouble).astype(float), dtype)


@pytest.mark.parametrize("first", [3000, 0], ids=["typical first pixel", "outlying first pixel"])
def test_moments_do_not_cancel(first):
    x = normal((2000, 1000, 1, 1) if gpu_kind() == "real" else (40, 20, 1, 1), np.float32) + 3000
    x[0, 0] = first
    one = gpuArray(np.ones(1, np.float32))
    _, moments = vlnn.vl_nnbnorm(gpuArray(x), one, one, epsilon=0, nargout=2)
    np.testing.assert_allclose(gather(moments), reference.moments(x, 0), rtol=1e-6)


@both_types
@pytest.mark.parametrize("shape", [(3, 5, 3, 2), (9, 9, 12, 4)], ids=str)
def test_a_fused_chain_gives_the_bits_of_its_steps(shape, dtype):
    x, residual = normal(shape, dtype), normal(shape, dtype, 1)
    bias, gain, offset, mean, sigma = normal((5, shape[2]), dtype, 2)
    moments = np.stack([mean, 1 + sigma**2], 1)
    chain = Epilogue(*map(gpuArray, (bias, gain, offset, moments, residual)), leak=0.1)
    stepwise = gpuArray(x)
    for fields in (["bias"], ["gain", "offset", "moments"], ["residual"], ["leak"]):
        stepwise = apply_steps(stepwise, Epilogue(**{f: getattr(chain, f) for f in fields}))
    fused = gather(apply_steps(gpuArray(x), chain))
    np.testing.assert_array_equal(fused, gather(stepwise))
    want = reference.bnorm(x + bias[:, None], gain, offset, moments) + residual
    assert_close(fused, reference.relu(want, 0.1), dtype)


def test_relu_of_what_is_not_finite():
    x = gpuArray(np.array([np.nan, -np.inf, np.inf, -1, 2], np.float32))
    np.testing.assert_array_equal(gather(vlnn.vl_nnrelu(x)), [0, 0, np.inf, 0, 2])
    np.testing.assert_array_equal(gather(vlnn.vl_nnrelu(x, 1)), [0, 0, 1, 0, 1])


POOLINGS = cases(
    [
        ((5, 7, 4, 2), (2, 2), (2, 2), (0, 0, 0, 0)),  # a row and a column are left over
        ((4, 5, 3, 1), (2, 2), (2, 2), (1, 1, 1, 0)),
        ((4, 4, 4, 1), (2, 2), (1, 3), (0, 1, 0, 1)),
        ((3, 4, 9, 2), (2, 2), (1, 1), (0, 1, 0, 0)),  # three threads, with a slot to spare in each
        ((3, 3, 20, 1), (2, 2), (1, 1), (0, 0, 0, 0)),  # threads with unequal shares of a pixel
        ((6, 37, 4, 1), (3, 3), (2, 2), (0, 0, 0, 0)),  # two strips
        ((5, 6, 1, 2), (3, 3), (2, 2), (2, 1, 1, 2)),
        ((3, 35, 4, 1), (3, 3), (1, 1), (1, 1, 1, 1)),
        ((4, 9, 1, 1), (3, 3), (1, 1), (0, 2, 2, 0)),
        ((4, 9, 1, 1), (3, 3), (1, 1), (2, 0, 0, 0)),
        ((7, 6, 2, 1), (5, 2), (2, 3), (4, 1, 0, 1)),  # overlaps one way, gaps the other
        ((17, 5, 2, 1), (3, 3), (1, 1), (1, 1, 1, 1)),  # three bands of rows
        ((11, 36, 1, 1), (5, 5), (1, 1), (2, 2, 4, 3)),  # bands cut down to fit in registers
        ((12, 20, 4, 1), (4, 3), (3, 2), (3, 2, 2, 0)),  # a whole stride of padding
        ((9, 19, 2, 1), (1, 2), (3, 5), (0, 0, 1, 0)),  # gaps both ways
        ((6, 4, 4, 1), (3, 1), (2, 1), (1, 1, 0, 0)),
        ((8, 9, 1, 1), (7, 7), (1, 1), (3, 3, 3, 3)),  # too wide for any band
        ((9, 10, 2, 1), (8, 3), (2, 8), (4, 1, 0, 1)),  # too large to slide
        ((9, 11, 2, 1), (9, 11), (1, 1), (0, 0, 0, 0)),  # one window, shared by a group of threads
    ],
    [
        ((55, 55, 96, 3), (3, 3), (2, 2), (0, 1, 0, 1)),
        ((28, 28, 192, 5), (3, 3), (1, 1), (1, 1, 1, 1)),
        ((57, 75, 21, 2), (3, 3), (1, 1), (1, 1, 1, 1)),
        ((113, 111, 64, 2), (2, 2), (2, 2), (0, 0, 0, 0)),
        ((7, 7, 2048, 9), (7, 7), (1, 1), (0, 0, 0, 0)),
        ((120, 90, 3, 2), (120, 90), (1, 1), (0, 0, 0, 0)),
        ((20, 21, 12, 2), (13, 13), (1, 1), (6, 6, 6, 6)),
    ],
)


@both_types
@pytest.mark.parametrize("method", ["max", "avg"])
@pytest.mark.parametrize("case", POOLINGS, ids=str)
def test_pooling(case, method, dtype):
    shape, window, stride, pad = case
    x = normal(shape, dtype)
    if method == "max":  # ties everywhere, and windows with nothing to choose
        x = np.round(x)
        x[normal(shape, dtype, 1) > 1] = np.nan
        x[:3, :3, 0] = -np.inf
        x[-3:, -3:, -1] = np.nan
    want = reference.pool(x, window, stride, pad, method)
    dy = normal(want.shape, dtype, 2)
    options = {"stride": stride, "pad": pad, "method": method}
    assert_close(gather(vlnn.vl_nnpool(gpuArray(x), window, **options)), want, dtype)
    dx = vlnn.vl_nnpool(gpuArray(x), window, gpuArray(dy), **options)
    assert_close(gather(dx), reference.pool_backward(x, dy, window, stride, pad, method), dtype)


@pytest.mark.gpu
def test_a_long_average_keeps_its_digits():
    x = normal((2000, 2000, 2, 1), np.float32) + 100
    y = vlnn.vl_nnpool(gpuArray(x), (2000, 2000), method="avg")
    np.testing.assert_allclose(gather(y).ravel(), x.mean((0, 1, 3), np.float64), rtol=2e-7)


@both_types
@pytest.mark.parametrize("workspace", [0, 64, 1 << 24])
@pytest.mark.parametrize(
    "case",
    cases(
        [
            ((2, 1, 12, 2), (5, 2, 0.3, 0.75)),  # in registers, as are the next two
            ((2, 1, 4, 1), (4, 1, 0.3, 0.75)),
            ((1, 2, 8, 1), (1, 1, 0.3, 0.75)),
            ((1, 3, 7, 1), (5, 1, 0.3, 0.75)),
            ((1, 3, 8, 1), (16, 0, 1, 0.5)),  # the L2 norm of each pixel
        ],
        [((27, 27, 96, 4), (5, 1, 0.02, 0.75)), ((3, 3, 512, 2), (1024, 1e-8, 1, 0.5))],
    ),
    ids=str,
)
def test_local_response_normalisation(case, workspace, dtype):
    shape, parameters = case
    x, dy = 3 * normal(shape, dtype), normal(shape, dtype, 1)
    with vlnn.configure(workspace=workspace):
        y = vlnn.vl_nnnormalize(gpuArray(x), parameters)
        dx = vlnn.vl_nnnormalize(gpuArray(x), parameters, gpuArray(dy))
    assert_close(gather(y), reference.lrn(x, parameters), dtype)
    assert_close(gather(dx), reference.lrn_backward(x, dy, parameters), dtype)


@both_types
@pytest.mark.parametrize(
    "shape",
    cases(
        [
            (3, 1, 1, 1),
            (13, 11, 2, 1),  # several pixels to a thread, and a tensor that ends within a vector
            (3, 3, 21, 1),  # several threads to a pixel, and a ragged last tile
            (1, 3, 8, 1),  # whole vectors
            (1, 2, 35, 1),  # too long for a tile
            (1, 1, 300, 2),  # with a tail
        ],
        [
            *((37, 41, channels, 3) for channels in (2, 3, 6, 20, 21, 150, 513, 1023, 1025)),
            (1, 1, 1000, 64),
            (1, 2, 30001, 2),
            (1, 1, 1 << 20, 1),
        ],
    ),
    ids=str,
)
def test_softmax(shape, dtype):
    x, dy = 3 * normal(shape, dtype) + 1000, normal(shape, dtype, 1)
    y = gather(vlnn.vl_nnsoftmax(gpuArray(x)))
    np.testing.assert_allclose(y, reference.softmax(x), rtol=reference.TOLERANCES[y.dtype])
    dx = vlnn.vl_nnsoftmax(gpuArray(x), gpuArray(dy))
    assert_close(gather(dx), reference.softmax_backward(x, dy), dtype)


@both_types
@pytest.mark.parametrize("dim", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "lengths",
    cases(
        [(4,), (4, 8, 4), (3, 1, 4, 2), (4, 4, 8, 4, 12, 4), (1, 2) * 4 + (3,)],
        [(64, 128, 32, 32), (33, 1, 70, 5, 9)],
    ),
    ids=str,
)
def test_concatenation(lengths, dim, dtype):
    shape = [3, 1, 2, 3] if sum(lengths) < 50 else [15, 17, 12, 5]
    shape[dim - 1] = sum(lengths)
    whole = normal(shape, dtype)
    parts = np.split(whole, np.cumsum(lengths[:-1], dtype=int), dim - 1)
    held = [channels_last(gpuArray(part)) for part in parts]
    np.testing.assert_array_equal(gather(vlnn.vl_nnconcat(held, dim)), whole)
    for got, want in zip(vlnn.vl_nnconcat(held, dim, gpuArray(whole)), parts, strict=True):
        np.testing.assert_array_equal(gather(got), want)


def test_concatenation_of_views_that_are_out_of_line():
    x = normal((2, 2, 1, 9), np.float32)
    flat = gpuArray(np.ascontiguousarray(x.transpose(3, 0, 1, 2)).ravel())
    shifted = flat[1:33].reshape(8, 2, 2, 1).transpose(1, 2, 3, 0)
    got = vlnn.vl_nnconcat([shifted, gpuArray(x)], 4)
    np.testing.assert_array_equal(gather(got), np.concatenate([gather(shifted), x], 3))
