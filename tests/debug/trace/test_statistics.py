"""The statistics kernels of both devices, against NumPy."""

import time

import numpy as np
import pytest

import vlnn
from tests.devices import gpu_kind
from vlnn.base.geometry import Epilogue
from vlnn.ops.data import get_backend

DTYPES = [np.float32, np.float64]


def expected(array):
    finite = array[np.isfinite(array)].astype(np.float64)
    ends = finite.min(initial=np.inf), finite.max(initial=-np.inf)
    return [*ends, finite.sum(), (finite**2).sum(), array.size - finite.size]


def check(row, array):
    want = expected(array)
    assert [*row[:2], row[4]] == [*want[:2], want[4]]
    assert abs(row[2] - want[2]) <= 1e-12 * np.sqrt(want[3] * array.size)
    assert row[3] == pytest.approx(want[3], rel=1e-12, abs=0)


def with_non_finite(shape, dtype, seed=0):
    random = np.random.default_rng(seed)
    array = random.standard_normal(shape).astype(dtype)
    for value in (np.nan, np.inf, -np.inf)[: array.size // 4]:
        array.flat[random.integers(array.size)] = value
    return array


def is_simulated(device):
    return device.name == "gpu" and gpu_kind() == "simulated"


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_of_every_size_class(device, dtype):
    # One element, ragged bursts and blocks, more than a batch, and arrays that are read alone.
    sizes = [1, 7, 63, 64, 65, 300, *range(20, 32)]
    sizes += [] if is_simulated(device) else [2047, 2049, 70_001, 1_048_577, 9_000_001]
    arrays = [with_non_finite(size, dtype, size) for size in sizes]
    collector = get_backend(device.name == "gpu").collector()
    rows = [collector.measure(device.put(array)) for array in arrays]
    table = collector.read()
    for row, array in zip(rows, arrays, strict=True):
        check(table[row], array)


def test_extremes_and_views(device):
    x = with_non_finite((4, 5, 3, 2), np.float32)
    arrays = [np.full(9, value, np.float32) for value in (np.nan, 3e38, -1e-30, 2)]
    held = [device.put(array) for array in arrays]
    arrays += [x, x[::2, :, 1:], x[::-1], x[:, :, :, 1]]
    x = device.put(x)
    held += [x, x[::2, :, 1:], x[::-1], x[:, :, :, 1]]
    collector = get_backend(device.name == "gpu").collector()
    rows = [collector.measure(array) for array in held]
    table = collector.read()
    for row, array in zip(rows, arrays, strict=True):
        check(table[row], array)


@pytest.mark.parametrize("keep", [False, True])
def test_changes(device, keep):
    shapes = [(3, 3, 2, 5), (7, 1), *([] if is_simulated(device) else [(3, 3, 512, 512)])]
    pairs = [
        (with_non_finite(shape, np.float32, 1), with_non_finite(shape, np.float32, 2))
        for shape in shapes
    ]
    pairs.append((pairs[0][0][:, :, 0, 0], pairs[0][1][:, :, 0, 0]))
    held = [(device.put(new), device.put(old)) for new, old in pairs]
    held[-1] = held[-1][0], device.put(pairs[-1][1].T.copy()).transpose(1, 0)  # other strides
    collector = get_backend(device.name == "gpu").collector()
    results = [collector.measure_change(new, old, keep) for new, old in held]
    table = collector.read()
    for (row, copy), (new, old) in zip(results, pairs, strict=True):
        check(table[row], new)
        with np.errstate(invalid="ignore"):
            check(table[row + 1], new - old)
        np.testing.assert_array_equal(vlnn.gather(copy), new if keep else None)


def test_measure_many_also_when_replayed(device):
    for run in range(5):  # on the GPU, the last two are replayed
        new, old, alone = (with_non_finite((3, 2, 5), np.float32, 3 * run + k) for k in range(3))
        collector = get_backend(device.name == "gpu").collector()
        earlier = [collector.measure(device.put(old)) for _ in range(run)]
        tasks = [(device.put(alone),), (device.put(new), device.put(old), True)]
        (first, nothing), (second, copy) = collector.measure_many(tasks)
        table = collector.read()
        with np.errstate(invalid="ignore"):
            wanted = {first: alone, second: new, second + 1: new - old}
        for row, array in (wanted | dict.fromkeys(earlier, old)).items():
            check(table[row], array)
        assert nothing is None and len(table) == run + 3
        np.testing.assert_array_equal(vlnn.gather(copy), new)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("steps", ["nr", "nsr", "sl", "ns"])
@pytest.mark.parametrize("shape", [(2, 3, 3, 8), (1, 5, 1, 3), (1, 1, 2, 1028), (9, 57, 57, 96)])
def test_an_epilogue_gives_the_bits_and_statistics_of_its_steps(device, dtype, steps, shape):
    if is_simulated(device) and np.prod(shape) > 200:
        pytest.skip("too large for the simulator")
    backend, random = get_backend(device.name == "gpu"), np.random.default_rng(3)
    x, residual = (backend.from_host(with_non_finite(shape, dtype, seed)) for seed in (4, 5))
    gain, offset, moments = (
        backend.from_host(random.uniform(0.5, 2, (shape[3], *rest)).astype(dtype))
        for rest in ((), (), (2,))
    )
    fields = {
        "n": {"gain": gain, "offset": offset, "moments": moments},
        "s": {"residual": residual},
        "r": {"leak": 0.0},
        "l": {"leak": 0.1},
    }
    collector = backend.collector()
    whole = Epilogue(**{name: value for step in steps for name, value in fields[step].items()})
    y = collector.apply_epilogue(x, whole)
    row = collector.fused_rows[0]
    table = collector.read()
    check(table[row], vlnn.gather(x))
    for k, step in enumerate(steps, 1):
        x = backend.apply_epilogue(x, Epilogue(**fields[step]))
        check(table[row + k], vlnn.gather(x))
    np.testing.assert_array_equal(vlnn.gather(y), vlnn.gather(x))


@pytest.mark.parametrize("leak", [0.0, 0.1])
@pytest.mark.parametrize("shape", [(2, 3, 3, 8), (1, 5, 1, 3), (9, 57, 57, 96)])
def test_a_relus_backward_pass(device, leak, shape):
    if is_simulated(device) and np.prod(shape) > 200:
        pytest.skip("too large for the simulator")
    backend = get_backend(device.name == "gpu")
    x, dy = (backend.from_host(with_non_finite(shape, np.float32, seed)) for seed in (6, 7))
    collector, want = backend.collector(), vlnn.gather(backend.relu_backward(x, dy, leak))
    dx = collector.relu_backward(x, dy, leak)
    row = collector.fused_rows[0]
    table = collector.read()
    np.testing.assert_array_equal(vlnn.gather(dx), want)
    check(table[row], vlnn.gather(dy))
    check(table[row + 1], want)


@pytest.mark.parametrize("channels", [3, 12])
def test_an_epilogue_over_several_waves_of_blocks(device, channels):
    pixels = 401 if is_simulated(device) else 1_600_001
    backend, random = get_backend(device.name == "gpu"), np.random.default_rng(3)
    x = backend.from_host(with_non_finite((1, 1, pixels, channels), np.float32))
    gain, moments = (random.uniform(0.5, 2, size).astype("f") for size in (channels, (channels, 2)))
    steps = Epilogue(None, *map(backend.from_host, (gain, gain, moments)), leak=0.1)
    collector, want = backend.collector(), vlnn.gather(backend.apply_epilogue(x, steps))
    y = collector.apply_epilogue(x, steps)
    row = collector.fused_rows[0]
    table = collector.read()
    np.testing.assert_array_equal(vlnn.gather(y), want)
    check(table[row], vlnn.gather(x))
    check(table[row + 2], want)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 3, 3, 8), (1, 5, 1, 3), (9, 57, 57, 96), (3, 2, 1, 4100)])
def test_a_batch_normalisations_backward_pass(device, dtype, shape):
    if is_simulated(device) and np.prod(shape) > 200:
        pytest.skip("too large for the simulator")
    backend, random = get_backend(device.name == "gpu"), np.random.default_rng(8)
    x, dy, gain = (random.standard_normal(one).astype(dtype) for one in (shape, shape, shape[-1]))
    dy.flat[1] = np.inf
    x, dy, gain = map(backend.from_host, (x, dy, gain))
    operands, collector = (x, dy, gain, backend.channel_moments(x, 1e-5)), backend.collector()
    found = collector.bnorm_backward(*operands, False)
    row = collector.fused_rows[0]
    check(collector.read()[row], vlnn.gather(found[0]))
    for got, want in zip(found, backend.bnorm_backward(*operands, False), strict=True):
        np.testing.assert_array_equal(vlnn.gather(got), vlnn.gather(want))


def test_the_clock_counts_seconds(device):
    backend = get_backend(device.name == "gpu")
    collector, started = backend.collector(), time.perf_counter()
    first = collector.clock()
    vlnn.synchronize()
    time.sleep(0.02)
    backend.relu_backward(*[backend.from_host(np.ones((1, 1, 1, 1), np.float32))] * 2, 0.0)
    second = collector.clock()
    table = collector.read()
    assert 0.019 < table[second, -1] - table[first, -1] < time.perf_counter() - started


@pytest.mark.gpu
def test_more_partial_results_than_the_scratch_holds():
    x = with_non_finite(3_000_000, np.float32)
    held, collector = vlnn.gpuArray(x), get_backend(True).collector()
    rows = [collector.measure(held) for _ in range(300)]
    table = collector.read()
    check(table[0], x)
    assert (table[rows, :5] == table[0, :5]).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernels_compile_for_a_real_gpu(dtype, dry):
    if gpu_kind() is not None:
        pytest.skip("the other tests run them")
    with dry.dry_gpu() as driver:
        backend = get_backend(True)
        collector, x = backend.collector(), backend.empty((64, 56, 56, 64), dtype)
        vector = backend.empty((64,), dtype)
        collector.clock(), collector.measure(x), collector.measure(vector)
        collector.measure_change(vector, vector, keep=dtype is np.float32)
        collector.apply_epilogue(x, Epilogue(None, vector, vector, x, x, 0.0))
        collector.read()
    assert len(driver.launches) == 9
    for kernel, signature, _ in driver.launches:
        report = dry.compile_checked(kernel, signature, dry.H100.capability)[2]
        if dtype is np.float32:  # only float32 must not spill
            assert " 0 bytes spill stores" in report, (kernel.name, report)
