"""Pooling over any window, and the choice of kernel. `sliding` is faster for small windows."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from vlnn.base.backend import Array, PoolMethod
from vlnn.base.geometry import PoolGeometry, ceil_div
from vlnn.cuda.array import empty, zeros
from vlnn.cuda.jit.arguments import Prepared
from vlnn.cuda.jit.kernel import Item, Vectors, kernel
from vlnn.cuda.lang.divisors import Divisor, divisor
from vlnn.cuda.lang.indexing import Grid, divide, grid, int32, locate, no_unroll, vector_width_for
from vlnn.cuda.lang.intrinsics import cuda, device_function
from vlnn.cuda.lang.reductions import (
    EXCHANGE_BYTES,
    Groups,
    group_max,
    group_min,
    group_position,
    group_sum,
    groups_of,
    next_power_of_two,
    resident_threads,
)
from vlnn.cuda.lang.vectors import (
    advance,
    as_float64,
    as_int64,
    fmax,
    like,
    load_strided,
    number,
    repeat,
    store_strided,
    where,
)
from vlnn.cuda.limits import Limits
from vlnn.cuda.ops.pooling import sliding
from vlnn.cuda.runtime.device import gpu
from vlnn.cuda.runtime.launch import launch_items

_NOWHERE = 1 << 62
_LEAST_PIXELS = 8  # for each member of a group
_VECTORS_EACH = 4  # for each thread, in the derivative of an average


class Windows(NamedTuple):
    """Each window and vector has a group of threads, arranged in rows of 2**shift."""

    geometry: PoolGeometry
    grid: Grid
    groups: Groups
    shift: int
    height: Divisor


class Patch(NamedTuple):
    """The pixels of a window that fall to one thread: every `down`-th row, and so on."""

    top: int
    bottom: int
    down: int
    left: int
    right: int
    across: int


@device_function
def _extent(index: int, stride: int, pad: int, window: int, size: int) -> tuple[int, int]:
    start = index * stride - pad
    return max(start, 0), min(start + window, size)


@device_function
def _patch(windows: Windows, row: int, column: int, member: int) -> Patch:
    g, across = windows.geometry, 1 << windows.shift
    top, bottom = _extent(row, g.stride_y, g.pad_top, g.window_height, g.height)
    left, right = _extent(column, g.stride_x, g.pad_left, g.window_width, g.width)
    down = windows.groups.members >> windows.shift
    return Patch(
        top + (member >> windows.shift), bottom, down, left + (member & across - 1), right, across
    )


@device_function
def _reciprocal(x: Vectors, pixels: int) -> Any:
    return number(1 / like(x, pixels))


@device_function
def _four_pixels(x: Vectors, place: int, step: int, room: int, filler: Any) -> Any:
    """Down a column, with `filler` for those that are `room` or more past the first."""
    return (
        x[place],
        x[place + step] if room > step else filler,
        x[place + 2 * step] if room > 2 * step else filler,
        x[place + 3 * step] if room > 3 * step else filler,
    )


@kernel(blocks_per_sm=4, shared_bytes=EXCHANGE_BYTES)
def pool_any(item: Item, windows: Windows, average: bool, x: Vectors, y: Vectors) -> None:
    task, member, owned = group_position(item, windows.groups)
    image, row, column, vector = locate(task, windows.grid)
    g, width = windows.geometry, windows.grid.vectors.value
    patch, pitch = _patch(windows, row, column, member), g.width * width
    rows, columns = patch.bottom - patch.top, patch.right - patch.left
    filler = like(x, 0 if average else -math.inf)
    best, total, step = filler, as_float64(like(x, 0)), patch.down * pitch
    across = patch.left
    while across < patch.right:
        origin = image * g.height * pitch + across * width + vector
        place, end = origin + patch.top * pitch, origin + patch.bottom * pitch
        while place < end:
            no_unroll()
            a, b, c, d = _four_pixels(x, place, step, end - place, filler)
            if average:
                total += as_float64((a + b) + (c + d))
            else:
                best = fmax(best, fmax(fmax(a, b), fmax(c, d)))
            place += 4 * step
        across += patch.across
    if average:
        total = group_sum(total, 1 << windows.groups.shift, cuda.blockDim.x)
        best = like(x, total) * _reciprocal(x, rows * columns)
    else:
        best = group_max(best, 1 << windows.groups.shift, cuda.blockDim.x)
    if owned and member == 0:
        y[task] = best


@kernel(shared_bytes=EXCHANGE_BYTES)
def max_pool_any_gradient(
    item: Item, windows: Windows, phase: Any, x: Vectors, dy: Vectors, dx: Vectors
) -> None:
    """Adds to `dx`, for windows far enough apart not to overlap. Vectors have one element."""
    task, member, owned = group_position(item, windows.groups)
    image, row, column, channel = locate(task, windows.grid)
    g = windows.geometry
    first_row, first_column, rows_apart, columns_apart = phase
    row, column = first_row + row * rows_apart, first_column + column * columns_apart
    patch = _patch(windows, row, column, member)
    best = like(x, -math.inf)
    rank = like(as_int64(like(x, 0)), _NOWHERE)  # of the best pixel, counting down columns
    across = patch.left
    while across < patch.right:
        down = patch.top
        while down < patch.bottom:
            value = x[((image * g.height + down) * g.width + across) * g.channels + channel]
            rank = where(value > best, like(rank, across * g.height + down), rank)
            best = fmax(best, value)
            down += patch.down
        across += patch.across
    nearest = 1 << windows.groups.shift
    rank = where(best == group_max(best, nearest, cuda.blockDim.x), rank, like(rank, _NOWHERE))
    winner = number(group_min(rank, nearest, cuda.blockDim.x))
    if owned and member == 0 and winner != _NOWHERE and row < g.out_height and column < g.out_width:
        across, down = divide(winner, windows.height)
        place = ((image * g.height + down) * g.width + across) * g.channels + channel
        output = ((image * g.out_height + row) * g.out_width + column) * g.channels + channel
        dx[place] = dx[place] + dy[output]


class Pixels(NamedTuple):
    geometry: PoolGeometry
    grid: Grid  # its `vectors` are the threads on a pixel
    vectors: int  # in a pixel
    stride_y: Divisor
    stride_x: Divisor


@device_function
def _covering(index: int, stride: Divisor, pad: int, window: int, outputs: int) -> tuple[int, int]:
    """The windows that hold an input."""
    first = divide(max(index + pad - window + stride.value, 0), stride)[0]
    return first, min(divide(index + pad, stride)[0] + 1, outputs)


@kernel(blocks_per_sm=2)
def average_pool_gradient(item: Item, pixels: Pixels, dy: Vectors, dx: Vectors) -> None:
    """A thread takes several of a pixel's vectors, which share the search for its windows."""
    image, y, x, vector = locate(item, pixels.grid)
    g, width, step = pixels.geometry, pixels.vectors, pixels.grid.vectors.value
    count = int32(divide(width - vector + step - 1, pixels.grid.vectors)[0])
    row, end = _covering(y, pixels.stride_y, g.pad_top, g.window_height, g.out_height)
    first, last = _covering(x, pixels.stride_x, g.pad_left, g.window_width, g.out_width)
    start = advance(dy, image * g.out_height * g.out_width * width + vector)
    target = advance(dx, ((image * g.height + y) * g.width + x) * width + vector)
    total = repeat(like(dy, 0), _VECTORS_EACH)
    while row < end:
        no_unroll()
        top, bottom = _extent(row, g.stride_y, g.pad_top, g.window_height, g.height)
        line, column = like(total, 0), first
        while column < last:
            no_unroll()
            left, right = _extent(column, g.stride_x, g.pad_left, g.window_width, g.width)
            source = advance(start, (row * g.out_width + column) * width)
            derivatives = load_strided(source, _VECTORS_EACH, step, 0, count, 0)
            line += derivatives * _reciprocal(dy, (bottom - top) * (right - left))
            column += 1
        total += line
        row += 1
    store_strided(target, total, step, 0, count)


def _plan_windows(
    limits: Limits, g: PoolGeometry, rows: int, columns: int, vector_width: int
) -> tuple[int, int, Prepared]:
    """Windows are shared among threads only when there are too few to keep the device busy."""
    tasks = g.batch * rows * columns * g.channels // vector_width
    height, width = min(g.window_height, g.height), min(g.window_width, g.width)
    wanted = min(resident_threads(limits) // tasks, height * width // _LEAST_PIXELS)
    groups = groups_of(tasks, max(wanted, 1))
    shift = next_power_of_two(width, groups.members).bit_length() - 1
    windows = Windows(
        g, grid(rows, columns, g.channels // vector_width), groups, shift, divisor(g.height)
    )
    return vector_width, groups.threads, Prepared(windows)


def _is_whole(g: PoolGeometry) -> bool:
    covers = g.window_height - g.pad_top >= g.height and g.window_width - g.pad_left >= g.width
    return covers and g.out_height == g.out_width == 1


@functools.lru_cache(maxsize=1024)
def _plan_forward(
    limits: Limits, g: PoolGeometry, dtype: np.dtype, method: PoolMethod
) -> tuple[Any, ...]:
    if not _is_whole(g) and (tuned := sliding.plan_forward(g, dtype, method)):
        return tuned
    plan = _plan_windows(limits, g, g.out_height, g.out_width, vector_width_for(g.channels, dtype))
    return pool_any, *plan, method == "avg"


@functools.lru_cache(maxsize=1024)
def _plan_average_backward(g: PoolGeometry, dtype: np.dtype) -> tuple[Any, ...]:
    vector_width = vector_width_for(g.channels, dtype)
    vectors = g.channels // vector_width
    threads, strides = ceil_div(vectors, _VECTORS_EACH), (divisor(g.stride_y), divisor(g.stride_x))
    pixels = Pixels(g, grid(g.height, g.width, threads), vectors, *strides)
    count = g.batch * g.height * g.width * threads
    return average_pool_gradient, vector_width, count, Prepared(pixels)


def _max_backward_in_phases(g: PoolGeometry, x: Array, dy: Array) -> Array:
    """Overlapping windows go in separate launches, which needs neither atomics nor scratch."""
    down = min(ceil_div(g.window_height, g.stride_y), g.out_height)
    across = min(ceil_div(g.window_width, g.stride_x), g.out_width)
    plan = _plan_windows(
        gpu().limits, g, ceil_div(g.out_height, down), ceil_div(g.out_width, across), 1
    )
    dx = zeros(x.shape, x.dtype)
    for column in range(across):
        for row in range(down):
            launch_items(max_pool_any_gradient, *plan, (row, column, down, across), x, dy, dx)
    return dx


def pool_forward(geometry: PoolGeometry, x: Array, method: PoolMethod) -> Array:
    y = empty(geometry.output_shape, x.dtype)
    launch_items(*_plan_forward(gpu().limits, geometry, x.dtype, method), x, y)
    return y


def pool_backward(geometry: PoolGeometry, x: Array, dy: Array, method: PoolMethod) -> Array:
    if method == "avg":
        dx = empty(x.shape, x.dtype)
        launch_items(*_plan_average_backward(geometry, x.dtype), dy, dx)
    elif tuned := sliding.plan_max_backward(gpu().limits, geometry, x.dtype):
        dx = empty(x.shape, x.dtype)
        launch_items(*tuned, x, dy, dx)
    else:
        dx = _max_backward_in_phases(geometry, x, dy)
    return dx
