"""Launching before the checks changes no result, whether or not the guess was right."""

import numpy as np
import pytest

import vlnn
from tests.dagnn.networks import assert_identical, build, conv, derivatives, host, random
from tests.devices import gpu_kind
from vlnn import dagnn
from vlnn.dagnn.executor.evaluator import Evaluation
from vlnn.debug import Debugger

SETTLED = 9  # after the probes and the recording, a list has run twice


@pytest.fixture(autouse=True)
def few_probes_and_a_short_head(monkeypatch):
    monkeypatch.setattr("vlnn.debug.trace.probe._ELEMENTS_PER_STEP", 1)
    monkeypatch.setattr("vlnn.debug.trace.probe._FIRST_PROBES", 2)
    monkeypatch.setattr("vlnn.dagnn.executor.speculation._MOST_GROUPS", 1)


@pytest.fixture
def early(monkeypatch):
    """For each evaluation, whether it had launched anything when its checks began."""

    def prepare(evaluation):
        found.append(evaluation.observer and evaluation.observer.speculation._started is not None)
        return original(evaluation)

    found, original = [], Evaluation._prepare
    monkeypatch.setattr(Evaluation, "_prepare", prepare)
    return found


def network(middle=None):
    net = build(("a", conv(1, 2, 1)), ("relu", middle or dagnn.ReLU()), ("b", conv(2, 1, 1)))
    net.move("gpu")
    return net


def step(net, seed=0, size=2):
    net.eval({"input": vlnn.gpuArray(random(size, 2, 1, 2, seed=seed))}, {"b": 1})
    return derivatives(net) | {"b": host(net.vars["b"].value)}


def edit_an_option(net):
    net.layers["a"].block.pad[0] = 1


def edit_weights_in_place(net):
    net.params["a_f"].value[...] = 3


def replace_weights(net):
    net.params["a_b"].value = vlnn.gpuArray(2 * host(net.params["a_b"].value))


@pytest.mark.skipif(not gpu_kind(), reason="needs a GPU, or the simulator")
@pytest.mark.parametrize("edit", [edit_an_option, edit_weights_in_place, replace_weights])
def test_an_edit_between_two_evaluations_takes_effect(early, edit):
    net, plain = network(), network()
    with Debugger(net, verbose=False):
        for _ in range(SETTLED):
            step(net)
        edit(net), edit(plain)
        found = step(net, seed=1)
    assert early[-1]
    assert_identical(found, step(plain, seed=1))


def test_a_right_guess_adds_no_launch_and_a_wrong_one_keeps_no_memory(early, dry):
    with dry.dry_gpu() as driver, Debugger(net := network(), verbose=False) as debugger:
        counts = []
        for _ in range(SETTLED):
            driver.launches.clear()
            step(net)
            counts.append(len(driver.launches))
        assert early[-4:] == [False, False, True, True] and len(set(counts[-4:])) == 1
        x, held = vlnn.gpuArray(random(2, 2, 1, 2)), vlnn.gpu_memory().in_use
        with pytest.raises(vlnn.ShapeError):
            net.eval({"input": x}, {"b": vlnn.gpuArray(np.ones((9, 9), np.float32))})
        assert early[-1] and vlnn.gpu_memory().in_use <= held
        step(net, size=3)
        assert not early[-1] and not debugger.captures


def test_a_custom_layer_is_never_launched_early(early, dry):
    class Doubled(dagnn.ElementWise):
        pure = True

        def forward(self, inputs, params):
            return [inputs[0] * 2]

        def backward(self, inputs, params, derOutputs):
            return [derOutputs[0] * 2], []

    with dry.dry_gpu(), Debugger(net := network(Doubled()), verbose=False):
        for _ in range(2 * SETTLED):
            step(net)
    assert not any(early)
