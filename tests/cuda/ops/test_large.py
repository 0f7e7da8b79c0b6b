"""The sizes of public failure reports, on a real GPU. PyTorch makes the data and checks it."""

import itertools
import math
import operator

import numpy as np
import pytest

import vlnn
from tests import reference
from tests.cuda.runtime import reports
from tests.cuda.runtime.reports import HUGE
from vlnn import gather, gpuArray

pytestmark = [pytest.mark.gpu, pytest.mark.large]

IMAGE = math.prod(HUGE[:3])
SAMPLED = [0, 2**31 // IMAGE, 2**32 // IMAGE, HUGE[3] - 1]  # the middle two straddle those sizes
SCALES = np.float32([*np.random.default_rng(0).uniform(0.5, 1, HUGE[3] - 1), 8])
sample = operator.itemgetter((..., SAMPLED))


@pytest.fixture(scope="module")
def torch():
    module = pytest.importorskip("torch")
    if vlnn.gpu_memory().total < 70 << 30:
        pytest.skip("needs a GPU of 80 GB")
    yield module
    module.cuda.empty_cache()
    vlnn.gpu_memory(empty_pool=True)


def assert_near(got, want, tolerance=1e-5):
    """Every element, relative to the largest."""
    assert got.shape == want.shape
    assert float(abs(got - want).max()) < tolerance * float(abs(want).max())


@pytest.mark.parametrize("report", reports.CONVOLUTIONS)
def test_a_reported_convolution(torch, report):
    def normal(shape):
        return torch.randn(shape[3], *shape[:3], device="cuda").permute(1, 2, 3, 0)

    x, f = map(normal, reports.CONVOLUTIONS[report])
    bias = torch.randn(f.shape[3], device="cuda")
    before = vlnn.gpu_memory(reset_peak=True).in_use
    y = vlnn.vl_nnconv(x, f, bias)
    dy = normal(y.shape)
    results = [y, *vlnn.vl_nnconv(x, f, bias, dy)]
    scratch = vlnn.gpu_memory().peak - before - sum(result.nbytes for result in results)
    assert scratch <= (256 << 20) + 64

    x, f, dy = (tensor.double().permute(3, 0, 1, 2) for tensor in (x, f, dy))
    y, dx, df = torch.zeros_like(dy) + bias, torch.zeros_like(x), torch.zeros_like(f)
    for r, s in itertools.product(*map(range, f.shape[1:3])):
        pixels = np.s_[:, r : r + y.shape[1], s : s + y.shape[2]]
        y += x[pixels] @ f[:, r, s].T
        dx[pixels] += dy @ f[:, r, s]
        df[:, r, s] = dy.flatten(0, 2).T @ x[pixels].flatten(0, 2)
    wanted = [*(tensor.permute(1, 2, 3, 0) for tensor in (y, dx, df)), dy.sum((0, 1, 2))]
    for got, want in zip(results, wanted, strict=True):
        assert_near(torch.from_dlpack(got), want)


@pytest.mark.parametrize("shape", reports.HAS_BNORM, ids=str)
def test_batch_norm_inference_takes_any_size(shape):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape, np.float32)
    gain, moments = (random.random(size, np.float32) + 1 for size in (shape[2], (shape[2], 2)))
    y = vlnn.vl_nnbnorm(*map(gpuArray, (x, gain, gain)), moments=gpuArray(moments))
    reference.assert_close(gather(y), reference.bnorm(x, gain, gain, moments), np.float32)


@pytest.fixture(scope="module")
def tile():
    return np.random.default_rng(1).uniform(0.1, 1, (*HUGE[:3], 1)).astype(np.float32)


@pytest.fixture(scope="class")
def x(torch, tile):
    torch.cuda.empty_cache()
    vlnn.gpu_memory(empty_pool=True)
    array = gpuArray(tile) * gpuArray(SCALES)
    np.testing.assert_array_equal(gather(sample(array)), tile * SCALES[SAMPLED])
    return array


class TestPastTwoToThe32:
    """Image n is one tile times `SCALES[n]`, so sums over the images are known in closed form."""

    @pytest.mark.parametrize("name", reports.IMAGE_OPS)
    def test_an_op_treats_the_last_image_like_the_first(self, x, name):
        op = reports.IMAGE_OPS[name]
        sampled = list(map(sample, reports.both_results(op, x)))  # lets go of each before the next
        for got, want in zip(sampled, reports.both_results(op, x[..., SAMPLED]), strict=True):
            for index in range(len(SAMPLED)):
                assert_near(got[..., index], want[..., index])

    def test_the_derivatives_of_grouped_filters(self, x, tile):
        f, bias, one = (
            reports.filled(x, reports.GROUPED_FILTERS),
            reports.filled(x, 64),
            gpuArray(tile),
        )
        _, df, db = vlnn.vl_nnconv(x, f, bias, x, pad=1, noDerData=True)
        _, df_of_tile, db_of_tile = vlnn.vl_nnconv(one, f, bias, one, pad=1)
        assert_near(df, df_of_tile * float(np.sum(SCALES**2, dtype=float)))
        assert_near(db, db_of_tile * float(SCALES.sum(dtype=float)))

    def test_batch_normalisation_in_training(self, x, tile):
        mean, square = (
            np.mean(tile.astype(float) ** p, (0, 1, 3)) * np.mean(SCALES.astype(float) ** p)
            for p in (1, 2)
        )
        sigma, count, gain = (
            np.sqrt(square - mean**2 + 0.5),
            x.size // 64,
            gpuArray(np.ones(64, "f4")),
        )
        dx, dgain, dbias, moments = vlnn.vl_nnbnorm(x, gain, gain, x, epsilon=0.5, nargout=4)
        assert_near(gather(moments), np.stack([mean, sigma], 1), 1e-6)
        assert_near(gather(dbias)[:, 0], count * mean, 1e-6)
        assert_near(gather(dgain)[:, 0], count * (square - mean**2) / sigma, 1e-6)
        assert_near(gather(dx[..., -1]), (gather(x[..., -1]) - mean) * 0.5 / sigma**3)

    @pytest.mark.parametrize("loss", ["softmaxlog", "log", "mshinge"])
    def test_a_loss(self, x, loss):
        def losses(data, *dzdy):
            return vlnn.vl_nnloss(data, reports.labels(data), *dzdy, loss=loss)

        assert_near(losses(x, 1)[..., SAMPLED], losses(x[..., SAMPLED], 1))
        assert_near(
            losses(x), losses(x[..., :700]) + losses(x[..., 700:1400]) + losses(x[..., 1400:])
        )

    def test_pooling_a_region_of_the_last_image(self, x):
        def results(data):
            rois = np.array([[data.shape[3], 150, 170, 208, 208]]).T
            y = vlnn.vl_nnroipool(data, rois, subdivisions=3)
            return y, vlnn.vl_nnroipool(data, rois, y, subdivisions=3)[..., -1]

        for got, want in zip(results(x), results(x[..., -1:]), strict=True):
            assert_near(got, want)

    def test_dropout_draws_afresh_to_the_end(self, x):
        kept = vlnn.vl_nndropout(x).transpose(3, 0, 1, 2).reshape(-1) != 0
        tail = kept[2**32 :]
        assert float(tail.mean()) == pytest.approx(0.5, abs=0.01)
        assert float((tail == kept[: tail.size]).mean()) == pytest.approx(0.5, abs=0.01)

    def test_reductions(self, x, tile):
        total = tile.sum(dtype=float) * SCALES.sum(dtype=float)
        assert float(x.sum()) == pytest.approx(total, rel=1e-6)
        last = (tile * SCALES[-1]).argmax()
        assert int(x.transpose(3, 0, 1, 2).argmax()) == x.size - IMAGE + last
