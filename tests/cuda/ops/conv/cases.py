"""Convolutions chosen by the code that they reach, and what they should give."""

import numpy as np

from tests import reference
from vlnn.ops.shapes import conv_geometry

DIRECTIONS = ("fprop", "dgrad", "wgrad")


def geometry(x, f, stride=1, pad=0, dilate=1):
    return conv_geometry(x, f, stride, pad, dilate)


CASES = {
    "one full tile": geometry((8, 16, 64, 1), (1, 1, 64, 128)),
    "steps reordered by tap": geometry((13, 11, 128, 3), (3, 3, 128, 136), pad=1),
    "taps reuse a row": geometry((47, 58, 64, 11), (3, 3, 64, 64), pad=1),
    "many items for each block": geometry((150, 130, 8, 3), (3, 3, 8, 40), pad=1),
    "one step in each of many items": geometry((150, 130, 16, 3), (1, 1, 16, 200)),
    "three channels": geometry((33, 29, 3, 4), (7, 7, 3, 64), stride=2, pad=3),
    "one output": geometry((40, 37, 64, 2), (3, 3, 64, 1), pad=1),
    "odd everywhere": geometry((17, 19, 21, 3), (3, 2, 21, 35), stride=(2, 1), pad=(1, 0, 2, 1)),
    "channels in pairs": geometry((14, 15, 6, 5), (3, 3, 6, 70)),
    "groups": geometry((13, 13, 96, 4), (5, 5, 48, 72), pad=2),
    "odd groups": geometry((12, 9, 15, 3), (3, 3, 5, 21)),
    "depthwise": geometry((19, 17, 24, 2), (3, 3, 1, 24), pad=1),
    "fully connected": geometry((6, 6, 64, 5), (6, 6, 64, 300)),
    "fully connected, one image": geometry((1, 1, 1000, 1), (1, 1, 1000, 130)),
    "stride over the filter": geometry((15, 14, 32, 4), (1, 1, 32, 48), stride=2),
    "phases of unequal length": geometry((31, 35, 4, 2), (11, 11, 4, 32), stride=4),
    "stride and dilation": geometry((21, 23, 8, 3), (3, 3, 8, 16), (2, 3), 4, dilate=(2, 2)),
    "too wide for short points": geometry((2, 8200, 4, 1), (2, 3, 4, 8), pad=1),
    "a long sum": geometry((12, 12, 512, 1), (7, 7, 512, 36)),
}


def operands(g, dtype, seed=0):
    """x, filters and dy, as tensors."""
    rng = np.random.default_rng(seed)
    shapes = g.input_shape, g.filter_shape, g.output_shape
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def expected(g, x, f, dy):
    """Each direction's result in float64, as a tensor."""
    reach_y = (g.out_height - 1) * g.stride_y + (g.filter_height - 1) * g.dilate_y + 1
    reach_x = (g.out_width - 1) * g.stride_x + (g.filter_width - 1) * g.dilate_x + 1
    bottom, b = reach_y - g.pad_top - g.height, reach_x - g.pad_left - g.width
    options = {
        "stride": (g.stride_y, g.stride_x),
        "pad": (g.pad_top, max(bottom, 0), g.pad_left, max(b, 0)),
        "dilate": (g.dilate_y, g.dilate_x),
    }
    x, f, dy = (tensor.transpose(1, 2, 3, 0) for tensor in (x, f, dy))
    with np.errstate(all="ignore"):
        results = reference.conv(x, f, **options), *reference.conv_backward(x, f, dy, **options)[:2]
    return {name: r.transpose(3, 0, 1, 2) for name, r in zip(DIRECTIONS, results, strict=True)}


def relative_error(got, want):
    return np.linalg.norm((got - want).ravel()) / np.linalg.norm(want.ravel())
