"""The views that a convolution is turned into, evaluated with NumPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cuda.ops.conv import cases
from vlnn.cuda.ops.conv.gemm import gemms, leaves_gaps, multi_pixel_gemms
from vlnn.cuda.ops.conv.layout import reusing_taps


def coordinates(axis):
    line, inner = np.divmod(np.arange(axis.length), axis.inner_size.value)
    outer, middle = np.divmod(line, axis.middle_size.value)
    digits = np.stack([outer, middle, inner], 1)
    return digits @ np.array([axis.outer, axis.middle, axis.inner]) + axis.origin


def positions(matrix, group):
    offset, y, x = (coordinates(matrix.rows)[:, None] + coordinates(matrix.columns)).transpose(
        2, 0, 1
    )
    inside = (y >= 0) & (y < matrix.height) & (x >= 0) & (x < matrix.width)
    return np.where(inside, offset + group * matrix.group_offset, 0), inside


def matrix(tensor, matrix, group):
    offset, inside = positions(matrix, group)
    return tensor.ravel()[offset] * inside


def evaluate(products, a, b, size):
    """The result, and how often each of its elements was written."""
    got, writes = np.zeros(size), np.zeros(size, int)
    for gemm in products:
        for group in range(gemm.groups):
            product = matrix(a, gemm.a, group) @ matrix(b, gemm.b, group).T
            offset, inside = positions(gemm.out, group)
            got[offset[inside]] = product[inside]
            np.add.at(writes, offset[inside], 1)
    return got, writes


@st.composite
def geometries(draw, most_dilation=3):
    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    window, stride, dilate, extra = pair(1, 5), pair(1, 4), pair(1, most_dilation), pair(0, 6)
    pad, (channels, filters), (groups, batch) = pair(0, 3) + pair(0, 3), pair(1, 4), pair(1, 3)
    size = [
        max((window[d] - 1) * dilate[d] + 1 - sum(pad[2 * d : 2 * d + 2]), 1) + extra[d]
        for d in (0, 1)
    ]
    shapes = (*size, channels * groups, batch), (*window, channels, filters * groups)
    return cases.geometry(*shapes, stride, pad, dilate)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(geometries(), st.booleans())
def test_the_products_write_each_result_once(g, swap_ab):
    x, f, dy = cases.operands(g, np.float64)
    sources = {"fprop": (x, f), "dgrad": (dy, f), "wgrad": (x, dy)}
    for direction, want in cases.expected(g, x, f, dy).items():
        a, b = sources[direction][:: -1 if swap_ab else 1]
        products = [one.swap_ab() if swap_ab else one for one in gemms(g, direction)]
        got, writes = evaluate(products, a, b, want.size)
        np.testing.assert_allclose(got, want.ravel(), atol=1e-12)
        assert writes.max() <= 1
        assert all(
            one.out_size == 0 or one.out_size == writes.sum() == want.size for one in products
        )
        assert writes.all() or leaves_gaps(g, direction)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(geometries(most_dilation=1))
def test_a_multi_pixel_gemm_writes_the_whole_result_once(g):
    x, f, dy = cases.operands(g, np.float64)
    wanted = cases.expected(g, x, f, dy)
    sources = {"fprop": (x, f), "dgrad": (dy, f), "wgrad": (x, dy)}
    for direction, want in wanted.items():
        for gemm in multi_pixel_gemms(g, direction, (8, 32)):
            assert gemm.out_size == want.size
            got, writes = evaluate([gemm], *sources[direction], gemm.partials * want.size)
            np.testing.assert_allclose(got.reshape(-1, *want.shape).sum(0), want, atol=1e-12)
            assert (writes == 1).all()
            if gemm.masks_taps:
                reached = want[:, : max(gemm.reached_height, 0), : max(gemm.reached_width, 0)]
                assert np.count_nonzero(reached) == np.count_nonzero(want)
                assert direction == "fprop" or not reached.size or reached[:, -1, -1].all()


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(geometries(), st.sampled_from(cases.DIRECTIONS), st.booleans())
def test_a_reused_row_is_the_one_that_the_step_would_load(g, direction, swap_ab):
    g = g._replace(channels=64 * g.groups, filters=64 * g.groups)
    for gemm in gemms(g, direction) + multi_pixel_gemms(g, direction, [256]):
        a = gemm.b if swap_ab else gemm.a
        if (width := reusing_taps(a)) > 1:
            taps = coordinates(a.rows)[:, None] + coordinates(a.columns)[::64]
            runs = taps.reshape(len(taps), -1, width, 3)
            np.testing.assert_array_equal(runs[0::2, :, 1:], runs[1::2, :, :-1])


def test_fprop_and_dgrad_reuse_rows_where_the_width_is_even():
    for width, taps in (12, 5), (13, 1):
        g = cases.geometry((9, width, 64, 2), (3, 5, 64, 64), pad=(1, 1, 2, 2))
        assert [reusing_taps(gemms(g, one)[0].a) for one in cases.DIRECTIONS] == [taps, taps, 1]
