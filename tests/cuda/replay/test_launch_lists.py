"""Recurring work is replayed from launch lists, with the same results as `checks="sync"`."""

import contextlib
import gc
import struct
import time
from unittest import mock

import numpy as np
import pytest

import vlnn
from tests.dagnn.networks import assert_identical, build, derivatives, host, random
from tests.debug import networks
from tests.devices import GPU
from tests.ops import test_conformance as conformance
from vlnn import dagnn
from vlnn.base.settings import settings
from vlnn.base.site import Site, current
from vlnn.cuda.array import empty
from vlnn.cuda.drivers.protocol import DriverError
from vlnn.cuda.jit.arguments import word_of
from vlnn.cuda.replay.recorder import call_eagerly, record_launches
from vlnn.cuda.replay.schedule import Schedule
from vlnn.cuda.runtime import device
from vlnn.cuda.runtime.faults import timestamp_marker
from vlnn.dagnn.executor.speculation import Speculation
from vlnn.debug import Debugger
from vlnn.train.optimizer import Optimizer

RUNS = 5
NEVER_REPLAYED = {"vl_nnloss", "vl_nnsoftmaxloss"}  # they check their labels


@pytest.fixture
def replays(monkeypatch):
    """For each replay, its iteration; None for an op's or an update's. Prepacking is left out."""
    iterations, run, replay = [], Schedule.run, Speculation.replay

    def counted(launches, inputs, iteration=None):
        if not all(kernel.packs for group in launches.groups for kernel, *_ in group.records):
            iterations.append(iteration)
        return run(launches, inputs, iteration)

    def watched(speculation, evaluation, *arguments):
        iterations.append(evaluation.iteration)
        return replay(speculation, evaluation, *arguments)

    monkeypatch.setattr(Schedule, "run", counted)
    monkeypatch.setattr(Speculation, "replay", watched)
    return iterations


def with_and_without_replay(compute):
    found = compute()
    with vlnn.configure(checks="sync"):
        assert_identical(found, compute())


def evaluations(replays):
    return [iteration for iteration in replays if iteration]


# Ops


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::vlnn.VlnnWarning")
@pytest.mark.parametrize("op", sorted({case["fn"] for case in conformance.CASES}))
def test_every_recorded_call_is_right_when_it_recurs(op, replays):
    for case in conformance.CASES:
        if case["fn"] == op and "outputs" in case:
            runs = [conformance.call(case, GPU) for _ in range(4)]
            conformance.compare(runs[-1], case["outputs"], case, case.get("tol"))
    assert replays or op in NEVER_REPLAYED


def test_an_op_reads_its_own_arguments_each_time(any_gpu, replays):
    def compute():
        results = {}
        for k in range(RUNS):
            x, f, b = (GPU.put(random(*size, seed=k)) for size in [(3, 3, 2), (2, 2, 2, 3), (3,)])
            y = vlnn.vl_nnconv(x[::-1], f, b, "Pad", [1, 0, 0, 0])
            parts = vlnn.vl_nnconcat([x, y[:, :1] * x[..., :1]], 3, GPU.put(random(3, 3, 5)))
            results |= {(k, n): one for n, one in enumerate([y, *parts])}
        return {key: host(one) for key, one in results.items()}

    with_and_without_replay(compute)
    assert replays


def test_another_option_or_layout_has_another_cache_key(any_gpu):
    data = random(4, 4, 2)
    x = GPU.put(data)
    for _ in range(RUNS):
        vlnn.vl_nnrelu(x[:2], leak=0.5)
    for view, leak in (np.s_[:2], 0.25), (np.s_[::2], 0.5), (np.s_[2:], 0.5):
        want = np.maximum(data[view], data[view] * leak)
        np.testing.assert_array_equal(host(vlnn.vl_nnrelu(x[view], leak=leak)), want)


def test_a_call_with_one_array_twice_is_not_replayed_for_two_arrays(any_gpu):
    x, dy = (GPU.put(random(3, 5, seed=k)) for k in range(2))
    for _ in range(RUNS):
        vlnn.vl_nnrelu(x, x)
    np.testing.assert_array_equal(host(vlnn.vl_nnrelu(x, dy)), host(dy) * (host(x) > 0))


def test_dropout_draws_anew_and_warnings_and_asserts_recur(any_gpu):
    x = GPU.put(np.ones((8, 8), np.float32))
    assert len({host(vlnn.vl_nndropout(x)).tobytes() for _ in range(RUNS)}) == RUNS
    pixel, gain, bias = (GPU.put(random(*size)) for size in [(1, 1, 2), (2,), (2,)])
    for _ in range(RUNS):
        with pytest.warns(vlnn.VlnnWarning, match="one value for each channel"):
            vlnn.vl_nnbnorm(pixel, gain, bias)
        vlnn.vl_nnloss(pixel, GPU.put(np.float32([1])))
    with pytest.raises(vlnn.LabelError):
        host(vlnn.vl_nnloss(pixel, GPU.put(np.float32([3]))))


def test_memory_that_is_neither_given_nor_returned_prevents_recording(dry_h100):
    x, other, kept = empty((4,), np.float32), empty((4,), np.float32), []
    assert record_launches(lambda: x + 1, [x])[1] is not None
    assert record_launches(lambda: x + other, [x])[1] is None
    assert record_launches(lambda: kept.append(x + 1), [x])[1] is None


def replayed(compute, x):
    """A replay's result and allocations. Its peak must be that without reuse and groups."""
    launches, pool, peaks = record_launches(lambda: compute(x), [x])[1], device.gpu().pool, []
    plainly = {"with_buffer_reuse": lambda same: same, "_FIRST_GROUP": 1, "_LARGEST_GROUP": 1}
    with mock.patch.multiple("vlnn.cuda.replay.schedule", **plainly):
        plain = Schedule(launches)
    gc.collect()  # arrays that earlier tests left would count towards the first peak
    for one in plain, Schedule(launches):
        result = None
        vlnn.gpu_memory(reset_peak=True)
        before, result = pool.count, one.run([x])
        buffers = pool.count - before
        peaks.append(vlnn.gpu_memory().peak)
    assert peaks[0] == peaks[1]
    return result, buffers


def test_a_launch_list_reuses_its_spent_buffers(any_gpu):
    def compute(x):
        for _ in range(6):
            x = x * 2
        return x

    result, buffers = replayed(compute, GPU.put(data := random(16)))
    np.testing.assert_array_equal(host(result), data * 64)
    assert buffers == 3  # two temporaries, and the result


def test_a_temporary_may_take_a_larger_buffer_and_a_result_may_not(any_gpu):
    def compute(x):
        x = (x + 1) * 2
        for size in 48, 32, 16:
            x = x[:size] * 2
        return x

    result, buffers = replayed(compute, GPU.put(data := random(64)))
    np.testing.assert_array_equal(host(result), (data[:16] + 1) * 16)
    assert (buffers, result._owner.size) == (3, result.nbytes)


def test_no_buffer_is_kept_across_the_peak(dry_h100):
    def compute(x):
        small = (x + 1)[:4] + 1
        small = (small[:, None] + x)[0, :4] + 1
        return small[0] + x

    assert replayed(compute, empty((256,), np.float32))[1] == 5


def test_launches_are_queued_in_groups_that_end_before_the_peak_would_rise(dry_h100):
    def lengths(compute):
        replayed(compute, x := empty((256,), np.float32))
        groups = Schedule(record_launches(lambda: compute(x), [x])[1]).groups
        return [len(group.records) for group in groups]

    assert lengths(lambda x: [x + k for k in range(80)]) == [4, 8, 16, 32, 20]
    assert lengths(lambda x: ((x + 1)[:4] + 1)[:, None] + x[:128]) == [2, 1]


def test_a_refused_launch_is_named_within_its_group(dry_h100, monkeypatch):
    def load(kernel, signature):
        def queue(blocks, values):
            if refusing and "sigmoid" in kernel.name:
                raise DriverError("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")

        return queue

    monkeypatch.setattr(dry_h100, "load", load)
    x, refusing, ops = empty((8,), np.float32), False, [vlnn.vl_nnrelu, vlnn.vl_nnsigmoid] * 2
    schedule, refusing = Schedule(record_launches(lambda: [op(x) for op in ops], [x])[1]), True
    with pytest.raises(vlnn.LaunchError, match="refused") as caught:
        schedule.run([x])
    assert len(schedule.groups) == 1
    assert (caught.value.op, len(caught.value.recent_launches)) == ("vl_nnsigmoid", 6)


def test_a_buffer_that_a_call_has_seen_is_not_reused(any_gpu):
    held = []

    def compute(x):
        call_eagerly(held.append, x * 2)
        for _ in range(3):
            x = x + 1
        return call_eagerly(lambda last: held.pop() + last, x)

    result, _ = replayed(compute, GPU.put(data := random(16)))
    np.testing.assert_allclose(host(result), data * 3 + 3, rtol=1e-6)


def test_a_replayed_op_holds_its_result_for_the_layer_that_called_it(dry_h100, replays):
    x, results = empty((1 << 20,), np.float32), []
    for k in range(RUNS):
        with mock.patch.object(current, "site", Site(1, f"layer{k}", "forward")):
            results = [vlnn.vl_nnrelu(x)]
    with pytest.raises(vlnn.OutOfMemoryError) as caught:
        empty((1 << 40,), np.float32)
    assert replays
    assert ("layer 'layer4', forward", results[0].nbytes) in caught.value.holders


def test_a_word_is_found_among_the_packed_parameters():
    layout, values = "qqf0q12sq?dq", [10, 11, 0.5, bytes(12), 14, True, 0.5, 17]
    words = np.frombuffer(struct.pack(layout, *values), np.int64)
    assert [words[word_of(layout, k)] for k in (0, 1, 4, 7)] == [10, 11, 14, 17]


# Evaluations


@pytest.mark.parametrize("make", [networks.residual, lambda: networks.chain(dropout=True)])
def test_training_steps(any_gpu, replays, make):
    def compute():
        net, results = make(), {}
        net.move("gpu")
        for k in range(RUNS):
            net.eval(networks.batch(GPU, seed=k), networks.SEED)
            networks.descend(net, 0.1)
            results |= {(k, name): der for name, der in derivatives(net).items()}
            results[k] = host(net.vars["objective"].value)
        results["input"] = host(net.vars["input"].der)
        return results | {"average": np.array(net.layers["loss"].block.average)}

    with_and_without_replay(compute)
    assert evaluations(replays) == [4, 5]


def test_seeds_and_accumulated_derivatives(any_gpu, replays):
    def compute():
        net = build(("conv", dagnn.Conv(size=[1, 1, 2, 2])), ("out", dagnn.Sigmoid()))
        net.move("gpu")
        net.accumulateParamDers = True
        for k, seed in enumerate([1] * RUNS + [2, np.float32([3])]):
            net.eval({"input": GPU.put(random(2, 2, 2, seed=k))}, {"out": seed})
        return derivatives(net)

    with_and_without_replay(compute)
    assert evaluations(replays) == [5]


def test_a_simplenn_keeps_its_values_and_moments(any_gpu, replays):
    def compute():
        weights = [random(4, 1), random(4, 1, seed=1), np.ones((4, 2), np.float32)]
        net = vlnn.vl_simplenn_move(networks.simple({"type": "bnorm", "weights": weights}), "gpu")
        for k in range(RUNS):
            res = vlnn.vl_simplenn(net, GPU.put(networks.data(seed=k)[0]))
        return {k: host(entry.x) for k, entry in enumerate(res)} | {"aux": host(res[4].aux)}

    with_and_without_replay(compute)
    assert evaluations(replays) == [4, 5]


@pytest.mark.parametrize("solver", [None, vlnn.solver.adam, vlnn.solver.rmsprop])
def test_the_trainer(any_gpu, replays, monkeypatch, solver):
    def noted(optimizer, *arguments):
        computed.update(evaluations(replays)[-1:] if settings().checks == "launch" else ())
        return step(optimizer, *arguments)

    computed, step = set(), Optimizer._step  # the iterations whose updates were not replayed
    monkeypatch.setattr(Optimizer, "_step", noted)

    def compute():
        net = networks.chain()
        networks.train(net, GPU, *networks.data(2 * RUNS + 2), solver=solver)
        return {param.name: param.value for param in net.params}

    with_and_without_replay(compute)
    assert RUNS + 1 in replays  # an evaluation
    assert (RUNS + 1 in computed) == (solver is vlnn.solver.adam)  # whose state is a struct


def test_a_launch_list_takes_no_more_memory_and_holds_none(dry_h100, replays):
    net, inputs = networks.residual(), networks.batch(GPU, count=64)
    net.move("gpu")
    reports = []
    for _ in range(RUNS + 1):
        net.eval(inputs, networks.SEED)
        reports.append(vlnn.gpu_memory(reset_peak=True))
    assert evaluations(replays) == [4, 5, 6]
    assert reports[-1].in_use == reports[1].in_use
    assert reports[-1].peak <= reports[1].peak


def test_a_launch_list_makes_the_same_launches_in_the_same_places(dry_h100):
    net, inputs, history = networks.residual(), networks.batch(GPU), device.gpu().history
    net.move("gpu")
    runs = []
    for iteration in range(1, RUNS + 1):
        first = history.count + 1
        net.eval(inputs, networks.SEED)
        launches = [history.launch(number) for number in range(first, history.count + 1)]
        assert {site.iteration for *_, site in launches} == {iteration}
        runs.append([(*rest, site.layer, site.direction) for *rest, site in launches])
    assert runs[-1] == runs[1]


def test_running_out_of_memory_on_a_launch_list_names_the_layer(dry_h100, replays):
    net, inputs = networks.residual(), networks.batch(GPU, count=64)
    net.move("gpu")
    with vlnn.configure(memory=vlnn.gpu_memory().in_use + (8 << 20)):
        for _ in range(3):
            net.eval(inputs, networks.SEED)
        net.reset()
        hoard = []
        with contextlib.suppress(vlnn.OutOfMemoryError):
            while True:
                hoard.append(empty((1024,), np.float32))
        with pytest.raises(vlnn.OutOfMemoryError) as caught:
            net.eval(inputs, networks.SEED)
        del hoard
        net.eval(inputs, networks.SEED)
    assert (caught.value.layer, caught.value.iteration) == ("conv1", 4)
    assert evaluations(replays) == [4, 5]


# Under a debugger


@pytest.mark.parametrize("loop", ["own", "trainer"])
def test_a_trace_is_the_same(any_gpu, replays, loop):
    def compute():
        net = networks.residual()
        images, labels = networks.data(2 * RUNS)
        with Debugger(net) as debugger:
            if loop == "trainer":
                networks.train(net, GPU, images, labels.astype(int))
            for k in range(RUNS if loop == "own" else 0):
                net.move("gpu")
                net.eval(networks.batch(GPU, seed=k), networks.SEED)
                networks.descend(net, 0.1)
        trace = debugger.trace
        readings = [one for iteration in trace.iterations for one in trace.readings(iteration)]
        return {k: np.array(repr(one._replace(time=0))) for k, one in enumerate(readings)}

    with_and_without_replay(compute)
    assert RUNS in evaluations(replays)


def test_a_replay_times_each_pass_with_few_launches_for_that(any_gpu):
    net, history, markers = networks.residual(), device.gpu().history, []
    net.move("gpu")
    with Debugger(net) as debugger:
        for _ in range(RUNS):
            first, started = history.count + 1, time.perf_counter()
            net.eval(networks.batch(GPU), networks.SEED)
            seconds, numbers = time.perf_counter() - started, range(first, history.count + 1)
            markers.append(sum(history.launch(k).kernel is timestamp_marker for k in numbers))
    times = {(one.layer, one.direction): one.time for one in debugger.trace.readings(RUNS)}
    assert markers[-1] < markers[1] / 2
    assert min(times.values()) >= 0 < times["conv1", "forward"]
    assert sum(times.values()) < seconds


def test_a_nan_on_a_launch_list_is_caught_and_captured(any_gpu, replays, tmp_path):
    net, (images, labels) = networks.chain(dropout=True), networks.data(2 * RUNS)
    images[1, 2, 0, -1] = np.nan
    raising = pytest.raises(vlnn.NonFiniteError, match=r"at \[1, 2, 0, 1\]")
    with raising as caught, Debugger(net, tmp_path):
        networks.train(net, GPU, images, labels)
    assert (caught.value.iteration, caught.value.layer) == (RUNS, "conv1")
    assert evaluations(replays) == [4, 5]
    capture = vlnn.debug.Capture.load(caught.value.capture)
    np.testing.assert_array_equal(capture.inputs["input"], images[..., -2:])
