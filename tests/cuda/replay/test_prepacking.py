"""A repeated prediction keeps its packed filters, which must never outlive the weights' values."""

import gc

import numpy as np
import pytest

import vlnn
from vlnn import dagnn
from vlnn.cuda.forcing import forcing
from vlnn.cuda.ops.conv.plan import tensor_method
from vlnn.cuda.runtime import device
from vlnn.cuda.runtime.faults import HISTORY_LENGTH, Launch, graph_marker


@pytest.fixture(
    params=[
        pytest.param("dry", marks=pytest.mark.cuda_compiler),
        pytest.param("real", marks=pytest.mark.gpu),
    ]
)
def packings(request):
    """Counts the packing launches of one evaluation. A real GPU's result is checked too."""

    def count(net, x):
        history = device.gpu().history
        before = history.count
        net.eval({"x": x})
        launches = [history.launch(number) for number in range(before + 1, history.count + 1)]
        if launches[-1].kernel is graph_marker:
            launches += map(Launch._make, history.graphs[history.count % HISTORY_LENGTH][0])
        if request.param == "real":
            fresh = residual_net()
            for param in fresh.params:  # through the host, since a launch would count as an edit
                param.value = vlnn.gpuArray(vlnn.gather(net.params[param.name].value))
            fresh.eval({"x": x})
            np.testing.assert_array_equal(*(vlnn.gather(n.vars["y"].value) for n in (net, fresh)))
        return sum(launch.kernel.packs for launch in launches)

    if request.param == "dry":
        request.getfixturevalue("dry_h100")
        device.gpu().history.count += HISTORY_LENGTH  # as on a real GPU, after other tests
    if not (method := tensor_method(vlnn.gpuDevice())):
        pytest.skip("only the tensor-core kernels pack filters")
    with forcing(method):
        yield count


def residual_net():
    net = dagnn.DagNN()
    net.addLayer("first", dagnn.Conv(size=[3, 3, 64, 64], pad=1), "x", "a", ["f1", "b1"])
    net.addLayer("norm", dagnn.BatchNorm(numChannels=64), "a", "b", ["gain", "offset", "moments"])
    net.addLayer("second", dagnn.Conv(size=[3, 3, 64, 64], pad=1), "b", "c", ["f2", "b2"])
    net.addLayer("sum", dagnn.Sum(), ["c", "x"], "y")
    vlnn.rng(0)
    net.initParams()
    net.params["moments"].value = np.ones((64, 2), np.float32)
    net.mode = "test"
    net.move("gpu")
    return net


def image(side=128):
    return vlnn.gpuArray(np.random.default_rng(0).standard_normal((side, side, 64, 1), np.float32))


def warmed_up(packings):
    net, x = residual_net(), image()
    assert [packings(net, x) > 0 for _ in range(6)] == [True] * 4 + [False] * 2
    return net, x


def scale(net, name):
    net.params[name].value *= 2


def set_one_element(net, name):
    net.params[name].value[0, 0] = 3


def write_through_a_view(net, name):
    view = net.params[name].value[1:]
    np.add(view, 1, out=view)


def replace(net, name):
    net.params[name].value = vlnn.gpuArray(vlnn.gather(net.params[name].value) + 1)


@pytest.mark.parametrize("name", ["f1", "b1", "gain", "offset", "moments", "f2", "b2"])
@pytest.mark.parametrize("edit", [scale, set_one_element, write_through_a_view, replace])
def test_an_edit_packs_again_once(packings, edit, name):
    net, x = warmed_up(packings)
    edit(net, name)
    assert packings(net, x) > 0
    assert packings(net, x) == 0


def test_swapped_weights_are_packed_again(packings):
    net, x = warmed_up(packings)
    first, second = net.params["f1"], net.params["f2"]
    first.value, second.value = second.value, first.value
    assert packings(net, x) > 0


class Increment(dagnn.ElementWise):
    pure = True

    def forward(self, inputs, params):
        inputs[0] += 1
        return [inputs[0] * 1]


def test_a_write_by_another_replay_packs_again(packings):
    net, x = warmed_up(packings)
    editor = dagnn.DagNN()
    editor.addLayer("edit", Increment(), "w", "out")
    editor.move("gpu")
    for _ in range(6):
        editor.eval({"w": net.params["f1"].value})
        assert packings(net, x) > 0


@pytest.mark.parametrize("export", ["__dlpack__", "__cuda_array_interface__"])
def test_exported_weights_are_packed_every_time(packings, export):
    net, x = warmed_up(packings)
    shared = getattr(net.params["f2"].value[:1], export)
    if callable(shared):
        shared()
    assert all(packings(net, x) > 0 for _ in range(3))


@pytest.mark.gpu
@pytest.mark.parametrize("owner", ["vlnn", "torch"])
@pytest.mark.parametrize("packings", ["real"], indirect=True)
def test_another_library_may_write_at_any_time(packings, owner):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    net, x = warmed_up(packings)
    tensor = torch.from_dlpack(net.params["f1"].value)
    if owner == "torch":
        tensor = tensor.clone()
        net.params["f1"].value = vlnn.from_dlpack(tensor)
    for _ in range(6):
        tensor += 0.01
        assert packings(net, x) > 0


def test_two_sizes_take_turns(packings):
    net, sizes = residual_net(), (image(), image(96))
    assert all(packings(net, x) > 0 for _ in range(6) for x in sizes)
    assert packings(net, sizes[1]) == 0


@pytest.mark.parametrize("setting", [{"memory": "1GiB"}, {"checks": "sync"}])
def test_nothing_is_kept_under_these_settings(packings, setting):
    net, x = residual_net(), image()
    with vlnn.configure(**setting):
        assert all(packings(net, x) > 0 for _ in range(6))


def kept_bytes(driver):
    in_use = vlnn.gpu_memory().in_use
    return driver.memory()[0] - in_use - device.gpu().pool._free_bytes


def train(net):
    net.mode = "normal"
    net.eval({"x": image()}, {"y": 1})


@pytest.mark.parametrize(
    "release",
    [lambda net: net.move("cpu"), lambda net: vlnn.gpu_memory(empty_pool=True), train],
    ids=["move", "empty_pool", "train"],
)
def test_packed_filters_are_held_but_not_in_use(dry_h100, release):
    net, x = residual_net(), image()
    idle, in_use = kept_bytes(dry_h100), []
    for _ in range(6):
        net.eval({"x": x})
        in_use.append(vlnn.gpu_memory().in_use)
    assert len(set(in_use)) == 1
    assert kept_bytes(dry_h100) - idle > 2 * net.params["f1"].value.nbytes
    release(net)
    gc.collect()
    assert kept_bytes(dry_h100) == idle


def test_the_workspace_limits_what_is_kept(dry_h100):
    net, x = residual_net(), image()
    idle, one_layer = kept_bytes(dry_h100), net.params["f1"].value.nbytes
    for k in range(4):
        net.addLayer(f"c{k}", dagnn.Conv(size=[3, 3, 64, 64], pad=1), "x", f"y{k}", ["f2", "b2"])
    with vlnn.configure(workspace=4 * one_layer):
        for _ in range(6):
            net.eval({"x": x})
    assert 3 * one_layer < kept_bytes(dry_h100) - idle <= 4 * one_layer


def test_a_network_that_only_just_fits_goes_on_running(dry):
    def evaluations(count, capacity):
        with dry.dry_gpu(capacity=capacity) as driver:
            net, x, reserved = residual_net(), image(), kept_bytes(driver)
            vlnn.gpu_memory(reset_peak=True)
            for _ in range(count):
                net.eval({"x": x})
            return vlnn.gpu_memory().peak + reserved

    needed = evaluations(3, 1 << 30)
    assert evaluations(8, needed) == needed
