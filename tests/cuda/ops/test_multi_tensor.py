"""Updates that share a launch give the bits of those that have one each."""

import struct

import numpy as np
import pytest

import vlnn
from tests.dagnn.networks import host
from tests.devices import GPU, gpu_kind
from vlnn.cuda.jit.arguments import struct_format
from vlnn.train.solvers import SOLVERS, Gradient, moved_state, weighted_sum

pytest.importorskip("numba_cuda")

from vlnn.cuda.ops.multi_tensor import MultiTensor

DTYPES = np.float32, np.float64
SIZES = 1, 300, 5, 64, 7, 2, 33, 9, 257, 3  # more than one launch takes


def updates(name, dtypes, sizes, together):
    """Two steps, so that the second has a state."""
    rng, solver = np.random.default_rng(0), SOLVERS.get(name)
    ders = [GPU.put(rng.standard_normal((n, 1)).astype(dtype)) for dtype in dtypes for n in sizes]
    held = [(der * der, 0) for der in ders]
    for _ in range(2):
        held = [
            solver.step(w, state, Gradient(der, 0.3, 0.01), solver.options({}), 0.1 * k, together)
            if solver
            else (weighted_sum(0.9, w, 0.1 * k, der, together), 0)
            for k, ((w, state), der) in enumerate(zip(held, ders, strict=True), 1)
        ]
        if together:
            together.flush()
    return [(host(w), moved_state(state, "cpu")) for w, state in held]


@pytest.mark.parametrize("name", [*SOLVERS, "average"])
def test_the_bits_are_the_same(any_gpu, name):
    sizes = SIZES + ((65_536, 65_537) if gpu_kind() == "real" else ())
    found, wanted = (updates(name, DTYPES, sizes, one) for one in (MultiTensor(), None))
    np.testing.assert_equal(found, wanted)


def test_the_trainer_updates_small_parameters_together(dry_h100):
    net = vlnn.dagnn.DagNN()
    for k in range(8):
        block = vlnn.dagnn.Conv(size=[1, 1, 2, 2])
        net.addLayer(f"conv{k}", block, f"x{k}", f"x{k + 1}", [f"f{k}", f"b{k}"])
    net.addLayer("loss", vlnn.dagnn.Loss(), ["x8", "label"], "objective")
    net.initParams()
    batch = {"x0": np.ones((1, 1, 2), np.float32), "label": np.array([2])}
    options = {"train": [0], "val": [], "gpus": [1], "expDir": None, "verbose": False}
    vlnn.cnn_train_dag(net, None, lambda *_: batch, numEpochs=1, **options)
    names = [launch.kernel.name for launch in dry_h100.launches]
    assert (names.count("multi_tensor"), names.count("sgd")) == (2, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SOLVERS, "average"])
def test_the_kernels_compile_and_their_arguments_fit(dry, name):
    if gpu_kind() is not None:
        pytest.skip("the other tests run them")
    with dry.dry_gpu() as driver:
        updates(name, DTYPES, [3], MultiTensor())
    variants = {one for one in driver.launches if one.kernel.name == "multi_tensor"}
    assert len(variants) == len(DTYPES)
    for kernel, signature, _ in variants:
        report = dry.compile_checked(kernel, signature, dry.T4.capability)[2]
        assert " 0 bytes stack frame" in report
        assert struct.calcsize(struct_format(signature)) <= 4096
