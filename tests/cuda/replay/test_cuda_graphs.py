"""Repeated test-mode evaluations run as a CUDA graph, which must never show in the results."""

import numpy as np
import pytest

import vlnn
from vlnn import dagnn
from vlnn.cuda.drivers.protocol import DriverError
from vlnn.cuda.runtime import device
from vlnn.cuda.runtime.faults import graph_marker


def residual_net():
    net = dagnn.DagNN()
    net.addLayer("first", dagnn.Conv(size=[1, 1, 2, 4]), "x", "a", ["f1", "b1"])
    net.addLayer("relu", dagnn.ReLU(), "a", "b")
    net.addLayer("pool", dagnn.Pooling(poolSize=[2, 2]), "b", "c")
    net.addLayer("second", dagnn.Conv(size=[1, 1, 4, 4]), "c", "d", ["f2", "b2"])
    net.addLayer("sum", dagnn.Sum(), ["c", "d"], "e")
    net.addLayer("last", dagnn.Sigmoid(), "e", "y")
    vlnn.rng(0)
    net.initParams()
    net.mode = "test"
    net.move("gpu")
    return net


def images(count, size=3):
    rng = np.random.default_rng(size)
    return [vlnn.gpuArray(rng.standard_normal((size, 3, 2, 1), np.float32)) for _ in range(count)]


def evaluate(net, x):
    """The result, and whether a graph computed it."""
    net.eval({"x": x})
    return net.vars["y"].value, device.gpu().history.recent()[-1].kernel is graph_marker


def layer_by_layer(net, x):
    copy = net.copy()
    copy.eval({"x": x})
    return vlnn.gather(copy.vars["y"].value)


def warmed_up():
    net = residual_net()
    assert [evaluate(net, x)[1] for x in images(4)] == [False, False, False, True]
    return net


def test_each_run_has_its_own_inputs_and_results(any_gpu):
    net, inputs = warmed_up(), images(3)
    results = [evaluate(net, x) for x in inputs]
    for x, (y, graphed) in zip(inputs, results, strict=True):
        assert graphed
        np.testing.assert_array_equal(vlnn.gather(y), layer_by_layer(net, x))
    with pytest.raises(vlnn.FreedVariableError):
        net.vars["c"].value  # noqa: B018


def scale_in_place(net):
    net.params["f2"].value *= 2


def replace_weights(net):
    net.params["f2"].value = net.params["f2"].value * 2


def change_an_option(net):
    net.layers["pool"].block.method = "avg"


@pytest.mark.parametrize("edit", [scale_in_place, replace_weights, change_an_option])
def test_an_edit_takes_effect_at_once(any_gpu, edit):
    net, (x,) = warmed_up(), images(1)
    before = vlnn.gather(evaluate(net, x)[0])
    edit(net)
    after = vlnn.gather(evaluate(net, x)[0])
    assert not np.array_equal(before, after)
    np.testing.assert_array_equal(after, layer_by_layer(net, x))


def test_another_size_or_sync_checks_go_layer_by_layer(any_gpu):
    net = warmed_up()
    assert not evaluate(net, *images(1, size=4))[1]
    with vlnn.configure(checks="sync"):
        assert not any(evaluate(net, x)[1] for x in images(4))


def test_a_precious_variable_is_among_the_results(any_gpu):
    net, inputs = residual_net(), images(5)
    net.vars["b"].precious = True
    assert [evaluate(net, x)[1] for x in inputs][-1]
    f, b = (net.params[name].value for name in ("f1", "b1"))
    want = vlnn.vl_nnrelu(vlnn.vl_nnconv(inputs[-1], f, b))
    np.testing.assert_array_equal(vlnn.gather(net.vars["b"].value), vlnn.gather(want))


def test_a_graph_holds_no_memory_between_runs(dry_h100):
    net, (x,) = residual_net(), images(1)
    held = []
    for _ in range(6):
        evaluate(net, x)
        held.append(vlnn.gpu_memory().in_use)
    assert evaluate(net, x)[1]
    assert len(set(held)) == 1


def test_a_fault_inside_a_graph_names_its_layer(dry_h100, monkeypatch):
    net = warmed_up()
    evaluate(net, *images(1))
    history = device.gpu().history
    inner, _ = history.graphs[history.count]
    history._breadcrumb[:2] = history.count, [site.layer for *_, site in inner].index("pool")

    def fail():
        raise DriverError("CUDA_ERROR_LAUNCH_FAILED")

    monkeypatch.setattr(device.gpu().driver, "synchronize", fail)
    with pytest.raises(vlnn.LaunchError) as caught:
        vlnn.synchronize()
    error = caught.value
    assert (error.layer, error.direction, error.iteration) == ("pool", "forward", 5)
    assert error.op == "vl_nnpool"
