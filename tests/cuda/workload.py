"""Small, ragged work that reaches every GPU kernel, and checks no result.

compute-sanitizer --tool memcheck python -m tests.cuda.workload [PART ...]
"""

import sys
from unittest import mock

import numpy as np

import vlnn
from tests.cuda.ops.conv.cases import CASES
from vlnn import dagnn, solver
from vlnn.base.geometry import NO_EPILOGUE, Epilogue
from vlnn.cuda import backend
from vlnn.cuda.forcing import METHODS, forcing
from vlnn.cuda.ops.multi_tensor import MultiTensor
from vlnn.ops import sums
from vlnn.ops.bnorm import check_sigmas
from vlnn.ops.parallel import sum_to
from vlnn.train import metrics
from vlnn.train.solvers import Sgd, weighted_sum


def random(dtype, *shape):
    return vlnn.gpuArray(np.random.default_rng(0).uniform(0.1, 1, shape).astype(dtype))


def both_ways(op, *args, **options):
    return op(*args, op(*args, **options), **options)


def streaming(dtype):
    for shape in (19, 23, 12, 17), (31, 29, 3, 9):  # in vectors, and not
        x, gain = random(dtype, *shape), random(dtype, shape[2])
        both_ways(vlnn.vl_nnrelu, x, leak=0.1)
        both_ways(vlnn.vl_nnsoftmax, x)
        both_ways(vlnn.vl_nnbnorm, x, gain, gain)
        backend.channel_sums(tensor := x.transpose(3, 0, 1, 2))
        backend.relu_backward_with_sums(tensor, tensor, 0.1)
        both_ways(vlnn.vl_nnnormalize, x, [5, 1, 1e-2, 0.75])
    with vlnn.configure(workspace=0):
        both_ways(vlnn.vl_nnnormalize, x, [2, 1, 1e-2, 0.5])
    for channels in 1000, 4100:  # several warps to a row, and a row with a tail
        both_ways(vlnn.vl_nnsoftmax, random(dtype, 1, 1, channels, 3))


def pooling(dtype):
    for x in random(dtype, 19, 37, 12, 2), random(dtype, 19, 37, 3, 1):
        for window, stride in (2, 2), (3, 2), (3, 1), (5, 3), (8, 3):
            both_ways(vlnn.vl_nnpool, x, window, stride=stride, pad=[1, 0, 1, 1])
        for window in 3, 8:
            both_ways(vlnn.vl_nnpool, x, window, pad=1, method="avg")
        for method in "max", "avg":
            both_ways(vlnn.vl_nnpool, x, [19, 37], method=method)


def losses(dtype):
    x, labels = random(dtype, 19, 23, 5, 3), vlnn.gpuArray(np.ones((19, 23, 1, 3), dtype))
    for loss, truth in ("softmaxlog", labels), ("mshinge", labels), ("hinge", np.ones_like(x)):
        both_ways(vlnn.vl_nnloss, x, truth, loss=loss)
    for aggregate in False, True:
        both_ways(vlnn.vl_nnpdist, x, x * 2, 1.5, aggregate=aggregate)


def other_ops(dtype):
    x, gain, moments = random(dtype, 19, 23, 5, 3), random(dtype, 5), random(dtype, 5, 2)
    both_ways(vlnn.vl_nnsigmoid, x)
    both_ways(vlnn.vl_nnnoffset, x, [0.5, 0.5])
    both_ways(vlnn.vl_nnspnorm, x, [3, 4, 0.5, 0.5])
    both_ways(vlnn.vl_nnnormalizelp, x, spatial=True)
    both_ways(vlnn.vl_nnconv, x, None, gain, stride=2, pad=1)
    both_ways(vlnn.vl_nnbnorm, x, gain, gain, moments=moments)
    check_sigmas(moments)
    vlnn.vl_nndropout(x, x, mask=vlnn.vl_nndropout(x, nargout=2)[1])
    vlnn.vl_taccum(2, x, 3, x)
    sums.scale(x, gain.reshape(1, 1, 5))
    sum_to(x, (1, 23, 1, 3))


def sampling(dtype):
    x = random(dtype, 19, 23, 5, 3)
    both_ways(vlnn.vl_nnbilinearsampler, x, random(dtype, 2, 21, 17, 3) * 3 - 1.7)
    both_ways(
        vlnn.vl_nnroipool, x, np.array([[1, 2, 3, 30, 9], [3, -1, 1, 4, 19]]).T, subdivisions=3
    )
    both_ways(vlnn.vl_nncrop, x, [1, 0, 2, 3])
    both_ways(vlnn.vl_nnconcat, [x, x[:, :, :3]], 3)


def arrays(dtype):
    x = random(dtype, 19, 23, 4, 3)
    np.where(x > 0.5, np.exp(x), x[::-1, :1]).astype(np.float16)
    x[:, :, [2, 0]].argmax()
    x.mean((0, 1, 3))
    x[x > 0.5] *= 2
    np.add.at(x, np.argsort(x[:, 0, 0, 0]), np.fmax.reduce(x, 0))


def training(dtype):
    x = random(dtype, 3, 5, 7, 9)
    for rule in solver.adam, solver.adagrad, solver.rmsprop, solver.adadelta, Sgd():
        rule(x, 0, x)
    weighted_sum(1, x, 1, x, together := MultiTensor())
    together.flush()
    metrics.multiclass(None, np.ones((1, 1, 1, 9)), [mock.Mock(x=x), None])
    collector, tensor, gain = backend.collector(), x.transpose(3, 0, 1, 2), random(dtype, 7)
    collector.clock()
    collector.measure(x)
    collector.measure_change(x, x * 2, keep=True)
    collector.apply_epilogue(tensor, Epilogue(None, gain, gain, random(dtype, 7, 2), tensor, 0.0))
    collector.bnorm_backward(tensor, tensor, gain, random(dtype, 7, 2), False)
    collector.count_active(backend.contiguous(tensor), 0, 0.99)
    collector.read()


def networks(dtype):
    """Reaches the marker kernels: a custom layer's, and a CUDA graph's."""

    class Halve(dagnn.Layer):
        def forward(self, inputs, params):
            return [inputs[0] / 2]

    for block in Halve(), dagnn.ReLU():
        net = dagnn.DagNN()
        net.addLayer("first", block, "x", "a")
        net.addLayer("second", dagnn.SoftMax(), "a", "y")
        net.move("gpu")
        net.mode = "test"
        x = random(dtype, 3, 5, 7, 9)
        for _ in range(5):
            net.eval({"x": x})


def convolutions(dtype):
    names = "odd everywhere", "groups", "three channels", "depthwise", "fully connected"
    names += "one step in each of many items", "taps reuse a row"
    for method in (None, *METHODS) if dtype == np.float32 else (None,):
        with forcing(method):
            for g in map(CASES.get, names if method in (None, "wgmma") else names[:2]):
                shapes = g.input_shape, g.filter_shape
                x, f = (random(dtype, np.prod(shape)).reshape(shape) for shape in shapes)
                y = backend.conv_forward(g, x, f, NO_EPILOGUE)
                backend.conv_backward_data(g, y, f, NO_EPILOGUE)
                backend.conv_backward_filters(g, x, y)


PARTS = {
    part.__name__: part
    for part in (
        streaming,
        pooling,
        losses,
        other_ops,
        sampling,
        arrays,
        training,
        networks,
        convolutions,
    )
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        for dtype in np.float32, np.float64:
            PARTS[name](dtype)
        vlnn.synchronize()
        print(name, "ran", flush=True)
