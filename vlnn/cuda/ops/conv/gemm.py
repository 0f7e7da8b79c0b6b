"""A convolution and both its gradients, each as an implicit GEMM.

    out[m, n] = sum over k of A[m, k] * B[n, k]

            A          B         M               N          K
    fprop   x          filters   output pixels   filters    taps x channels
    dgrad   dy         filters   input pixels    channels   taps x filters
    wgrad   x          dy        taps x channels filters    output pixels

No matrix is ever built. An `Axis` maps an index to a `Coordinate` in an NHWC tensor. An element of
a `Matrix` lies at the sum of its row's and its column's coordinates, and is zero (or not written)
where that is outside the image. So one kernel serves any stride, padding, dilation and direction.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from vlnn.base.geometry import ConvGeometry, Shape4, ceil_div
from vlnn.cuda.lang.divisors import Divisor, divisor

Direction = Literal["fprop", "dgrad", "wgrad"]

_WIDEST_BLOCK = 8  # pixels along a side; more save little


class Coordinate(NamedTuple):
    offset: int  # in elements
    y: int
    x: int


class Axis(NamedTuple):
    """Maps an index to a coordinate. The index has three digits, such as image, row and column.

    `outer`, `middle` and `inner` say how far a step of each digit moves.
    """

    length: int
    middle_size: Divisor
    inner_size: Divisor
    outer: Coordinate
    middle: Coordinate
    inner: Coordinate
    origin: Coordinate

    @property
    def digits(self) -> list[tuple[int, Coordinate]]:
        """The size and the step of each."""
        middle, inner = self.middle_size.value, self.inner_size.value
        outer = self.length // (middle * inner)
        return [(outer, self.outer), (middle, self.middle), (inner, self.inner)]

    @property
    def reach(self) -> Coordinate:
        """An upper bound on the magnitude of any index's coordinate."""
        moves = [(1, self.origin), *((size - 1, step) for size, step in self.digits)]
        return Coordinate(*(sum(count * abs(step[i]) for count, step in moves) for i in range(3)))

    def holds_vectors(self, width: int) -> bool:
        """Whether each `width` indices in turn are neighbours in memory, within one pixel."""
        steps = (self.outer, self.middle, self.origin)
        return (
            self.inner == (1, 0, 0)
            and self.inner_size.value % width == 0
            and all(step.offset % width == 0 for step in steps)
        )

    def stays_aligned(self, width: int) -> bool:
        steps = (self.outer, self.middle, self.inner, self.origin)
        return all(step.offset % width == 0 for step in steps)


class Matrix(NamedTuple):
    rows: Axis
    columns: Axis
    height: int
    width: int
    group_offset: int

    @property
    def elements(self) -> int:
        """About how many distinct elements of the tensor it covers."""
        span = self.rows.reach.offset + self.columns.reach.offset + 1
        return min(self.rows.length * self.columns.length, span)

    def transposed(self) -> "Matrix":
        return self._replace(rows=self.columns, columns=self.rows)

    def holds_vectors(self, width: int) -> bool:
        """Whether it can be read in aligned vectors along a row."""
        return (
            self.columns.holds_vectors(width)
            and self.rows.stays_aligned(width)
            and self.group_offset % width == 0
        )


class Gemm(NamedTuple):
    a: Matrix  # M x K
    b: Matrix  # N x K
    out: Matrix  # M x N
    groups: int
    out_size: int = 0  # the result's size, if this GEMM computes all of it; else 0
    partials: int = 1  # whole results that it writes one after another, to be summed
    masks_taps: int = 0  # whether a column must skip the taps that lie outside its filter
    is_wgrad: int = 0
    reached_height: int = 0  # with `masks_taps`: the part of the result that any tap reaches
    reached_width: int = 0

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.a.rows.length, self.b.rows.length, self.a.columns.length

    def swap_ab(self) -> "Gemm":
        return self._replace(a=self.b, b=self.a, out=self.out.transposed())


_IMAGE, _Y, _X, _CHANNEL = range(4)  # of filters, the "image" is the filter


class _Digit(NamedTuple):
    size: int
    dimension: int
    step: int = 1
    extra_offset: int = 0  # elements that each step adds to the offset


def _coordinate(shape: Shape4, digit: _Digit) -> Coordinate:
    _, dimension, step, extra_offset = digit
    offset = step * math.prod(shape[dimension + 1 :]) + extra_offset
    return Coordinate(offset, step * (dimension == _Y), step * (dimension == _X))


def _axis(shape: Shape4, digits: Sequence[_Digit], origin: tuple[int, int] = (0, 0)) -> Axis:
    # Digits of size 1 go outermost, so that the innermost digit is one that moves.
    moving = [digit for digit in digits if digit.size > 1]
    outer, middle, inner = [_Digit(1, _IMAGE, 0)] * (3 - len(moving)) + moving
    y, x = origin
    return Axis(
        outer.size * middle.size * inner.size,
        divisor(middle.size),
        divisor(inner.size),
        _coordinate(shape, outer),
        _coordinate(shape, middle),
        _coordinate(shape, inner),
        Coordinate((y * shape[_X] + x) * shape[_CHANNEL], y, x),
    )


def _matrix(
    shape: Shape4,
    rows: Sequence[_Digit],
    columns: Sequence[_Digit],
    group: _Digit,
    origin: tuple[int, int] = (0, 0),
) -> Matrix:
    group_offset = _coordinate(shape, group).offset * (group.size > 1)
    axes = _axis(shape, rows, origin), _axis(shape, columns)
    return Matrix(*axes, shape[_Y], shape[_X], group_offset)


def _pixels(batch: int, height: int, width: int, step_y: int = 1, step_x: int = 1) -> list[_Digit]:
    return [_Digit(batch, _IMAGE), _Digit(height, _Y, step_y), _Digit(width, _X, step_x)]


def _patch(height: int, width: int, depth: int, step_y: int = 1, step_x: int = 1) -> list[_Digit]:
    return [_Digit(height, _Y, step_y), _Digit(width, _X, step_x), _Digit(depth, _CHANNEL)]


def dense_matrix(rows: int, columns: range) -> Matrix:
    """Some columns of a row-major matrix that is stored from the first of them on."""
    shape = (rows, 1, 1, len(columns))
    dense = _matrix(
        shape, [_Digit(rows, _IMAGE)], [_Digit(columns.stop, _CHANNEL)], _Digit(1, _IMAGE)
    )
    shifted = dense.columns._replace(origin=Coordinate(-columns.start, 0, 0))
    return dense._replace(columns=shifted, group_offset=rows * len(columns))


def _fprop(g: ConvGeometry, down: int = 1, across: int = 1) -> Gemm:
    """Each row of the GEMM computes `down` x `across` output pixels."""
    channels, filters = g.channels // g.groups, g.filters // g.groups
    blocks = g.batch, ceil_div(g.out_height, down), ceil_div(g.out_width, across)
    height = g.filter_height + (down - 1) * g.stride_y
    width = g.filter_width + (across - 1) * g.stride_x
    inputs = _matrix(
        g.input_shape,
        _pixels(*blocks, down * g.stride_y, across * g.stride_x),
        _patch(height, width, channels, g.dilate_y, g.dilate_x),
        _Digit(g.groups, _CHANNEL, channels),
        (-g.pad_top, -g.pad_left),
    )
    weights = _matrix(
        g.filter_shape,
        [_Digit(down, _Y, -g.stride_y), _Digit(across, _X, -g.stride_x), _Digit(filters, _IMAGE)],
        _patch(height, width, channels),
        _Digit(g.groups, _IMAGE, filters),
    )
    outputs = _matrix(
        g.output_shape,
        _pixels(*blocks, down, across),
        _patch(down, across, filters),
        _Digit(g.groups, _CHANNEL, filters),
    )
    gemm = Gemm(inputs, weights, outputs, g.groups, math.prod(g.output_shape))
    if down * across == 1:
        return gemm
    return gemm._replace(masks_taps=1, reached_height=g.out_height, reached_width=g.out_width)


def _wgrad(g: ConvGeometry, down: int = 1, across: int = 1) -> Gemm:
    """Each k covers `down` x `across` pixels, and each of those has its own partial result."""
    inputs, weights, outputs, *_ = _fprop(g, down, across)
    out_size, filters = math.prod(g.filter_shape), g.filters // g.groups
    columns = [
        _Digit(down, _Y, -g.stride_y, across * out_size),
        _Digit(across, _X, -g.stride_x, out_size),
        _Digit(filters, _IMAGE),
    ]
    partials = weights._replace(rows=_axis(g.filter_shape, columns))
    views = inputs.transposed(), outputs.transposed(), partials.transposed()
    return Gemm(*views, g.groups, out_size, down * across, is_wgrad=1)


class _Phases(NamedTuple):
    """Along one dimension, the input positions that equally many filter taps reach.

    Position cell * stride + phase * dilation - pad is reached by tap phase + t * period from output
    cell - t * reach, for t below `taps`.
    """

    first_phase: int
    phases: int
    taps: int
    period: int
    reach: int
    first_cell: int
    cells: int
    first_position: int
    merged: int = 1  # neighbouring cells that one row stands for


def _phases(size: int, window: int, stride: int, dilation: int, pad: int) -> Iterator[_Phases]:
    common = math.gcd(stride, dilation)
    period, reach = stride // common, dilation // common
    taps, longer = divmod(window, period)
    for phases, count in ((range(longer), taps + 1), (range(longer, period), taps)):
        if phases and count:
            first = -((phases[-1] * dilation - pad) // stride)
            cells = (size - 1 + pad - phases[0] * dilation) // stride + 1 - first
            position = first * stride + phases[0] * dilation - pad
            if cells > 0:
                yield _Phases(phases[0], len(phases), count, period, reach, first, cells, position)


def _merged_phases(size: int, window: int, stride: int, pad: int, merged: int) -> _Phases:
    """Every position of `merged` cells, with all the taps that reach any. It takes no dilation."""
    skipped, early = divmod(pad, stride)
    phases, extra = merged * stride, merged - 1
    taps, cells = ceil_div(window, stride) + extra, ceil_div(size + early, phases)
    return _Phases(-extra * stride, phases, taps, stride, 1, skipped + extra, cells, -early, merged)


def _dgrad(g: ConvGeometry, v: _Phases, h: _Phases) -> Gemm:
    """Pixels go from right to left, as the taps do, so that `layout.reusing_taps` applies."""
    channels, filters = g.channels // g.groups, g.filters // g.groups
    last = (h.cells - 1) * h.merged
    outputs = _matrix(
        g.output_shape,
        _pixels(g.batch, v.cells, h.cells, v.merged, -h.merged),
        _patch(v.taps, h.taps, filters, -v.reach, -h.reach),
        _Digit(g.groups, _CHANNEL, filters),
        (v.first_cell, h.first_cell + last),
    )
    weights = _matrix(
        g.filter_shape,
        _patch(v.phases, h.phases, channels),
        [_Digit(v.taps, _Y, v.period), _Digit(h.taps, _X, h.period), _Digit(filters, _IMAGE)],
        _Digit(g.groups, _IMAGE, filters),
        (v.first_phase, h.first_phase),
    )
    data = _matrix(
        g.input_shape,
        _pixels(g.batch, v.cells, h.cells, v.merged * g.stride_y, -h.merged * g.stride_x),
        _patch(v.phases, h.phases, channels, g.dilate_y, g.dilate_x),
        _Digit(g.groups, _CHANNEL, channels),
        (v.first_position, h.first_position + last * g.stride_x),
    )
    return Gemm(outputs, weights, data, g.groups)


def _widest_strides(g: ConvGeometry) -> ConvGeometry:
    """A single output has any stride, and a wide one spares dgrad the taps that reach nothing."""
    if g.out_height == 1 and g.dilate_y == 1:
        g = g._replace(stride_y=max(g.filter_height, g.height + g.pad_top))
    if g.out_width == 1 and g.dilate_x == 1:
        g = g._replace(stride_x=max(g.filter_width, g.width + g.pad_left))
    return g


def gemms(g: ConvGeometry, direction: Direction) -> list[Gemm]:
    """The GEMMs that make up a result, each writing its own part of it.

    A strided dgrad takes up to four, one for each class of pixels that equally many taps reach, so
    that no work goes into inserted zeros.
    """
    if direction == "fprop":
        return [_fprop(g)]
    if direction == "wgrad":
        return [_wgrad(g)]
    g = _widest_strides(g)
    vertical = _phases(g.height, g.filter_height, g.stride_y, g.dilate_y, g.pad_top)
    horizontal = _phases(g.width, g.filter_width, g.stride_x, g.dilate_x, g.pad_left)
    parts = [_dgrad(g, v, h) for v, h in itertools.product(vertical, horizontal)]
    if len(parts) == 1 and not leaves_gaps(g, direction):
        return [parts[0]._replace(out_size=math.prod(g.input_shape))]
    return parts


def _multi_pixel_dgrad(g: ConvGeometry, down: int, across: int) -> Gemm:
    vertical = _merged_phases(g.height, g.filter_height, g.stride_y, g.pad_top, down)
    horizontal = _merged_phases(g.width, g.filter_width, g.stride_x, g.pad_left, across)
    return _dgrad(g, vertical, horizontal)._replace(
        out_size=math.prod(g.input_shape),
        masks_taps=1,
        reached_height=min((g.out_height - 1) * g.stride_y + g.filter_height - g.pad_top, g.height),
        reached_width=min((g.out_width - 1) * g.stride_x + g.filter_width - g.pad_left, g.width),
    )


_MULTI_PIXEL: dict[Direction, Callable[[ConvGeometry, int, int], Gemm]] = {
    "fprop": _fprop,
    "dgrad": _multi_pixel_dgrad,
    "wgrad": _wgrad,
}


def multi_pixel_gemms(g: ConvGeometry, direction: Direction, widths: Iterable[int]) -> list[Gemm]:
    """For a small N, such as a first layer's dgrad: a GEMM that fills each of these tile widths.

    One row of A serves a block of neighbouring pixels, and each pixel adds its own columns to N, so
    A is read far fewer times. B then holds padding zeros, which must not meet an infinity in A.
    So fprop and dgrad skip the taps outside a column's filter, and wgrad takes whole blocks only.
    """
    channels, filters = g.channels // g.groups, g.filters // g.groups
    run = {"fprop": channels, "dgrad": filters}.get(direction)
    if run == 1 or g.dilate_y * g.dilate_x > 1 or leaves_gaps(g, direction):
        return []
    make, columns = _MULTI_PIXEL[direction], filters
    shapes = list(itertools.product(range(1, _WIDEST_BLOCK + 1), repeat=2))
    if direction == "wgrad":
        shapes = [s for s in shapes if g.out_height % s[0] == g.out_width % s[1] == 0]
    if direction == "dgrad":
        g = _widest_strides(g)
        columns = channels * g.stride_y * g.stride_x
    if direction != "dgrad" or columns == channels:  # else even one cell merges several phases
        shapes.remove((1, 1))

    @functools.cache
    def reads_of_a(shape: tuple[int, int]) -> float:
        """Narrow blocks cost less, since neighbouring rows then share more lines of L1."""
        m, _, k = make(g, *shape).mnk
        return m * k * (1 + shape[1] / 32)

    best = []
    for width in widths:
        if fitting := [shape for shape in shapes if columns * math.prod(shape) <= width]:
            best.append(make(g, *min(fitting, key=reads_of_a)))
    return list(dict.fromkeys(best))


def leaves_gaps(g: ConvGeometry, direction: Direction) -> bool:
    """Whether the stride skips some pixels, so that no GEMM of a dgrad writes them."""
    g = _widest_strides(g)
    dimensions = (g.filter_height, g.stride_y, g.dilate_y), (g.filter_width, g.stride_x, g.dilate_x)
    return direction == "dgrad" and any(
        window < stride or math.gcd(stride, dilation) > 1 for window, stride, dilation in dimensions
    )
