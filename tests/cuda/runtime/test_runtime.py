"""Memory, late complaints about data, threads, Ctrl-C and the kernel cache."""

import gc
import inspect
import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import vlnn
from tests.devices import gpu_kind
from vlnn import dagnn, gather, gpuArray
from vlnn.cuda.array import empty
from vlnn.cuda.runtime.staging import staging_arrays
from vlnn.dagnn.arrays import drop_later

MIB = 1 << 20


@pytest.fixture
def some_gpu(request):
    """The real one, or else one that only keeps accounts."""
    if gpu_kind() == "real":
        yield
    else:
        with request.getfixturevalue("dry").dry_gpu():
            yield


def network():
    net = dagnn.DagNN()
    net.addLayer("pool", dagnn.Pooling(poolSize=[3, 3], pad=1), "x", "a")
    net.addLayer("norm", dagnn.BatchNorm(numChannels=4), "a", "b", ["g", "o", "m"])
    net.addLayer("relu", dagnn.ReLU(), "b", "c")
    net.addLayer("loss", dagnn.Loss(), ["c", "label"], "objective")
    net.initParams()
    net.move("gpu")
    return net


def batch(side, label=1, seed=0):
    x = np.random.default_rng(seed).standard_normal((side, side, 4, 2), np.float32)
    return {"x": gpuArray(x), "label": gpuArray(np.full((1, 1, 1, 2), label, np.float32))}


def step(net, inputs):
    net.eval(inputs, {"objective": 1})
    return net.params["g"].der


def in_use():
    gc.collect()
    return vlnn.gpu_memory().in_use


def test_a_thousand_iterations_do_not_grow(some_gpu):
    net, inputs, marks = network(), batch(16), []
    for count in 10, 1000:
        for _ in range(count):
            step(net, inputs)
        vlnn.synchronize()
        marks.append((in_use(), vlnn.gpu_memory().held))
    assert marks[1][0] == marks[0][0]
    assert marks[1][1] <= marks[0][1]


def test_running_out_names_the_holders_and_leaves_the_network_usable(some_gpu):
    net, large = network(), batch(512)  # 8 MiB for each variable
    with vlnn.configure(memory=(cap := in_use() + 20 * MIB)):
        with pytest.raises(vlnn.OutOfMemoryError, match=r"wants 8\.0 MiB") as caught:
            step(net, large)
        error = caught.value
        assert (error.layer, error.direction, error.wanted) == ("loss", "backward", 8 * MIB)
        assert error.held + error.free == cap
        assert ("layer 'pool', forward", 8 * MIB) in error.holders
        assert step(net, batch(16)).shape[0] == 4


@pytest.mark.large
def test_more_than_the_card_has_is_refused_and_nothing_is_lost(some_gpu):
    kept, total = gpuArray([1.0, 2.0]), vlnn.gpu_memory().total
    with pytest.raises(vlnn.OutOfMemoryError, match="free on the GPU") as caught:
        empty((2 * total,), np.uint8)
    assert caught.value.wanted == 2 * total > caught.value.free
    assert vlnn.gpu_memory().held < total / 2
    assert gather(kept + 1).tolist() == ([2, 3] if gpu_kind() == "real" else [0, 0])


def test_arrays_that_are_dropped_later_never_raise_the_peak(dry_h100):
    first = [empty((1024,), np.float32) for _ in range(100)]
    last, peak = weakref.ref(first[0]), vlnn.gpu_memory().peak
    drop_later(first)
    del first
    assert last() is not None
    second = [empty((1024,), np.float32) for _ in range(100)]
    assert last() is None
    drop_later(second)
    del second
    report = vlnn.gpu_memory()
    assert (report.in_use, report.peak) == (0, peak)


def test_the_pool_and_garbage_are_emptied_before_giving_up(dry):
    with dry.dry_gpu(capacity=20 * MIB):
        cycle = [empty((8 * MIB,), np.uint8), [empty((MIB,), np.uint8) for _ in range(8)]]
        cycle.pop()
        cycle.append(cycle)
        del cycle
        assert empty((19 * MIB,), np.uint8).nbytes == 19 * MIB


@pytest.mark.parametrize("label", [5, 1.5, np.nan])
def test_a_bad_label_on_the_gpu_is_reported_by_the_next_synchronisation(any_gpu, label):
    net = network()
    step(net, batch(2))
    step(net, batch(2, label))
    assert repr(net.params["g"].value).startswith("<gpuArray")  # looking does not swallow it
    with pytest.raises(vlnn.LabelError, match=f"{label:g}") as caught:
        vlnn.synchronize()
    assert (caught.value.layer, caught.value.iteration) == ("loss", 2)
    assert np.isfinite(gather(step(net, batch(2)))).all()


def test_a_thread_hears_only_of_its_own_labels(any_gpu):
    inputs = batch(1, label=9)
    vlnn.vl_nnloss(inputs["x"], inputs["label"])
    with ThreadPoolExecutor(1) as other:
        other.submit(vlnn.synchronize).result()
    with pytest.raises(vlnn.LabelError):
        vlnn.synchronize()


def test_threads_with_a_network_each_get_what_they_get_alone(any_gpu):
    side, steps = (64, 50) if gpu_kind() == "real" else (2, 2)
    together = threading.Barrier(2)

    def train(seed, start=lambda: None):
        net, inputs = network(), batch(side, seed=seed)
        start()
        return [gather(step(net, inputs)) for _ in range(steps)]

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(train, (1, 2), [together.wait] * 2))
    np.testing.assert_array_equal(results, [train(1), train(2)])


@pytest.mark.filterwarnings("ignore:This process.*is multi-threaded")
def test_a_forked_child_does_not_wait_for_its_parents_gpu(dry):
    with dry.dry_gpu() as driver:
        driver.synchronize = lambda: os._exit(1)
        child = multiprocessing.get_context("fork").Process(target=vlnn.synchronize)
        child.start()
        child.join(60)
    assert child.exitcode == 0


def interrupted_at(count, work):
    """Whether a Ctrl-C at that call or return in the GPU's runtime came before the end."""
    events = itertools.count()

    def interrupt(frame, event, _):
        ours = f"vlnn{os.sep}cuda{os.sep}" in frame.f_code.co_filename
        closing = frame.f_code.co_flags & inspect.CO_GENERATOR  # Python ignores an error there
        if ours and not closing and event in ("call", "c_return") and next(events) == count:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_anywhere_leaves_things_working(some_gpu):
    net, inputs = network(), batch(8)
    step(net, inputs)
    want, before = gather(step(net, inputs)), in_use()
    count = 0
    while interrupted_at(count, lambda: gather(step(net, inputs))):
        count += 1
    assert count > 100
    with ThreadPoolExecutor(1) as other:  # it would wait for ever on a lock left held
        got = other.submit(lambda: gather(step(net, inputs))).result(timeout=60)
    np.testing.assert_array_equal(got, want)
    assert in_use() == before


COMPILE = "from tests.cuda.runtime.test_runtime import compile_a_kernel; compile_a_kernel()"


def compile_a_kernel():
    from tests.cuda.dry import dry_gpu
    from vlnn.cuda.jit.cache import cubin_for

    with dry_gpu() as driver:
        vlnn.vl_nnrelu(gpuArray(np.ones(4, np.float32)))
    return cubin_for(driver.launches[0].kernel, driver.launches[0].signature, (8, 0))


class TestCache:
    @pytest.fixture(autouse=True)
    def folder(self, dry, tmp_path, monkeypatch):
        monkeypatch.setenv("VLNN_CACHE", str(tmp_path / "cache"))
        return tmp_path / "cache"

    def test_a_kernel_is_compiled_once(self, caplog):
        with caplog.at_level("INFO", "vlnn"):
            assert compile_a_kernel() == compile_a_kernel()
        assert caplog.text.count("compiling GPU kernel") == 1

    @pytest.mark.parametrize(
        "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"?" + b[100:]]
    )
    def test_a_damaged_entry_is_replaced(self, folder, damage):
        compile_a_kernel()
        (entry,) = folder.glob("cuda/*")
        entry.write_bytes(broken := damage(entry.read_bytes()))
        cubin = compile_a_kernel()
        assert cubin.startswith(b"\x7fELF")
        assert entry.read_bytes().endswith(cubin)
        assert not broken.endswith(cubin)

    def test_a_cache_that_cannot_be_written_only_costs_time(self, folder):
        folder.write_text("a file in the folder's place, which stops root as well")
        assert compile_a_kernel().startswith(b"\x7fELF")

    @pytest.mark.slow
    def test_processes_share_it(self, folder):
        command, root = [sys.executable, "-c", COMPILE], Path(__file__).parents[3]
        processes = [subprocess.Popen(command, cwd=root) for _ in range(3)]
        assert [process.wait(200) for process in processes] == [0, 0, 0]
        (entry,) = folder.glob("cuda/*")
        written = entry.stat().st_mtime_ns
        compile_a_kernel()
        assert entry.stat().st_mtime_ns == written


def test_compiling_keeps_no_callers_array_alive(dry, tmp_path, monkeypatch):
    from vlnn.cuda.jit.cache import cubin_for

    def compile_beside_an_array(kernel, signature):
        array = np.zeros(1)
        cubin_for(kernel, signature, (9, 0))
        return weakref.ref(array)

    monkeypatch.setenv("VLNN_CACHE", str(tmp_path))
    with dry.dry_gpu() as driver:
        vlnn.debug.statistics(empty((4,), np.float32))  # Numba tries and drops overloads in these
    gc.disable()
    try:
        assert compile_beside_an_array(*driver.launches[0][:2])() is None
    finally:
        gc.enable()


def test_a_staging_array_is_not_reused_while_a_view_of_it_lives(dry_h100):
    arrays = staging_arrays((4, 3))
    view = next(arrays)[1:].T[0]
    address, others = view.ctypes.data - 12, [next(arrays) for _ in range(3)]
    assert len({address, *(array.ctypes.data for array in others)}) == 4
    del view
    assert next(arrays).ctypes.data == address
