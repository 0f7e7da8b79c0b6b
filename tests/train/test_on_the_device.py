"""Training's launches, synchronisations and memory, counted on the dry driver."""

import numpy as np
import pytest

import vlnn
from tests.cuda.dry import compile_checked, dry_gpu
from tests.train.toys import make_imdb, train
from vlnn import solver
from vlnn.cuda.jit.arguments import PROLOGUE
from vlnn.cuda.runtime.faults import foreign_marker
from vlnn.train.solvers import sgd

pytestmark = pytest.mark.usefixtures("dry")


@pytest.mark.parametrize("name", solver.__all__)
def test_an_update_is_one_launch(name):
    rule = getattr(solver, name)
    with dry_gpu() as driver:
        w = vlnn.gpuArray(np.zeros((3, 3, 8, 16), np.float32))
        _, state = rule(w, 0, w)
        driver.launches.clear()
        rule(w, state, w)
        assert len(driver.launches) == 1


def test_only_every_tenth_batch_waits_and_memory_does_not_grow(kind):
    def cost(batches):
        waits = []
        with dry_gpu() as driver:
            driver.synchronize = lambda: waits.append(len(driver.launches))
            train(kind, imdb=make_imdb(2 * batches, 0), batchSize=2, numEpochs=1, gpus=[1])
            return len(set(waits)), vlnn.gpu_memory().peak

    (few_waits, small_peak), (waits, peak) = cost(20), cost(60)
    assert waits - few_waits == 4 and peak == small_peak


def test_the_kernels_compile_and_float32_updates_stay_in_float32():
    with dry_gpu() as driver:
        for name in (None, *solver.__all__):
            train("simple", solver=name, gpus=[1], numEpochs=1)
        for name in solver.__all__:  # on its own, an update is not a multi-tensor kernel
            getattr(solver, name)(x := vlnn.gpuArray(np.ones(4, np.float32)), 0, x)
        sgd(x, 0, x)
    variants = {
        (launch.kernel.name, *launch.kernel.variant): launch[:2] for launch in driver.launches
    }
    in_prologue = compile_checked(foreign_marker, (*PROLOGUE, int), (9, 0))[0].count(".f64")
    for name in ("sgd", "adam", "adagrad_rmsprop", "adadelta"):
        for key in (name,), ("multi_tensor", name):
            assert compile_checked(*variants[key], (9, 0))[0].count(".f64") == in_prologue
    assert compile_checked(*variants["class_errors",], (9, 0))[1]
