"""Kernels that find the range, sum, sum of squares and non-finite count of arrays.

Each block writes a partial result, and `combine_partials` later reduces those of many arrays
at once, in a fixed order. Sums are kept in float64, where no float32 square overflows or vanishes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vlnn.cuda.jit.kernel import Item, Pointer, Vectors, kernel
from vlnn.cuda.lang.indexing import int32, no_unroll, unrolled
from vlnn.cuda.lang.intrinsics import cuda, device_function, seconds
from vlnn.cuda.lang.reductions import shared_memory, warp_max, warp_sum
from vlnn.cuda.lang.vectors import (
    advance,
    as_float64,
    deinterleave,
    elements,
    horizontal_max,
    horizontal_min,
    horizontal_sum,
    join,
    load_strided,
    number,
    pick,
    pointer_like,
    repeat,
    shift_in,
    single,
    store_strided,
    width_of,
)
from vlnn.cuda.limits import BLOCK, BLOCK_SHIFT, SIMULATED, WARP, WARP_SHIFT, WARPS

FIELDS = 6  # as `vlnn.base.backend.Collector.read` lists them
BURST = 16  # a burst is the loads that a thread has in flight at once
BLOCKS_PER_SM = 3  # blocks on a multiprocessor

_TIME = FIELDS - 1
_BURST_SHIFT = BLOCK_SHIFT + BURST.bit_length() - 1


@device_function
def block_of(item: int) -> int:
    """The block's index. In the simulator, one block does the work of all."""
    return item // cuda.blockDim.x if SIMULATED else cuda.blockIdx.x


@device_function
def empty_partial(infinity: Any) -> Any:
    return infinity, -infinity, 0.0, 0.0, int32(0)


@device_function
def accumulated(partial: Any, vector: Any, infinity: Any) -> Any:
    """Add a vector to a partial result: (min, max, sum, sum of squares, non-finite count)."""
    low, high, total, squares, bad = partial
    wide = as_float64(vector)
    added = horizontal_sum(wide * wide)
    summed = horizontal_sum(wide)
    if added < math.inf:  # one test shows that every element is finite
        low, high = min(low, horizontal_min(vector)), max(high, horizontal_max(vector))
        return low, high, total + summed, squares + added, bad
    left = int32(width_of(vector))
    while left:
        no_unroll()
        value = number(vector)
        if abs(value) < infinity:
            low, high, exact = min(low, value), max(high, value), np.float64(value)
            total, squares = total + exact, squares + exact * exact
        else:
            bad = int32(bad + 1)
        vector, left = shift_in(vector, elements(vector)[0]), int32(left - 1)
    return low, high, total, squares, bad


@functools.cache
def block_reducer(count: int) -> Callable[..., None]:
    """Make `reduce_block(own, infinity, partials, place, apart)`, which all threads must call.

    It reduces each thread's `count` partial results over the block, and writes them to rows that
    are `apart` apart. For each, one warp finds the range and another the sums.
    """
    make_shared = shared_memory(count * _TIME * BLOCK * 8)

    @unrolled(count)
    def stage(k: int, shared: Vectors, given: Any) -> Vectors:
        own, model = given
        low, high, total, squares, bad = pick(own, k)
        me, extremes = cuda.threadIdx.x, join(single(-low), single(high))
        shared[me], shared[BLOCK + me], shared[2 * BLOCK + me] = total, squares, bad
        pointer_like(advance(shared, 3 * BLOCK), model)[me] = extremes
        return advance(shared, _TIME * BLOCK)

    @device_function
    def reduce_block(own: Any, infinity: Any, partials: Pointer, place: int, apart: int) -> None:
        shared, lane = make_shared(single(0.0)), cuda.threadIdx.x & WARP - 1
        model = repeat(single(infinity), 2)
        stage(shared, (own, model))
        cuda.syncthreads()
        warp = cuda.threadIdx.x >> WARP_SHIFT
        if warp >= 2 * count:
            return
        shared = advance(shared, (warp >> 1) * _TIME * BLOCK)
        row = (place + (warp >> 1) * apart) * FIELDS
        if warp & 1:
            ranges = pointer_like(advance(shared, 3 * BLOCK), model)
            lows, highs = deinterleave(_column(ranges, lane), 2)
            extremes = warp_max(join(single(horizontal_max(lows)), single(horizontal_max(highs))))
            if lane == 0:
                partials[row], partials[row + 1] = -number(extremes), number(elements(extremes)[1])
                partials[row + _TIME] = seconds()
        else:
            sums = join(_column_sum(shared, lane), _column_sum(shared, BLOCK + lane))
            sums = warp_sum(join(sums, _column_sum(shared, 2 * BLOCK + lane)))
            total, squares, bad = elements(sums)
            if lane == 0:
                partials[row + 2], partials[row + 3] = number(total), number(squares)
                partials[row + 4] = number(bad)

    return reduce_block


@device_function
def _column(shared: Vectors, first: int) -> Any:
    """The values that one lane of every warp wrote to shared memory."""
    return load_strided(advance(shared, first), WARPS, WARP, 0, WARPS, 0)


@device_function
def _column_sum(shared: Vectors, first: int) -> Any:
    return single(horizontal_sum(_column(shared, first)))


reduce_one, _reduce_two = block_reducer(1), block_reducer(2)


@device_function
def _own_bursts(item: int, ends: Any, sizes: Any) -> tuple[int, int, int, int]:
    """This thread's block and array, its last burst's first element, and the step between bursts.

    The walk starts from the end, which is still in the cache if the array was just written.
    """
    block, which, first = int32(block_of(item)), int32(0), int32(0)
    for end in ends:
        if block >= int32(end):
            which, first = int32(which + 1), int32(end)
    burst = (pick(sizes, which) - 1 >> _BURST_SHIFT) - (block - first)
    start = (burst << _BURST_SHIFT) + cuda.threadIdx.x
    return block, which, start, int32(pick(ends, which) - first) << _BURST_SHIFT


@device_function
def _burst(x: Pointer, start: int, size: int, infinity: Any) -> tuple[Vectors, int]:
    """Where a thread's burst begins, and how many of its elements exist."""
    first = advance(pointer_like(x, single(infinity)), start)
    return first, int32(min(size - start + BLOCK - 1 >> BLOCK_SHIFT, BURST))


@device_function
def _accumulated_burst(partial: Any, values: Any, count: int, infinity: Any) -> Any:
    """Elements past the end were loaded as NaN, so they are taken off the non-finite count."""
    low, high, total, squares, bad = accumulated(partial, values, infinity)
    return low, high, total, squares, int32(bad + count - BURST)


@kernel(blocks_per_sm=BLOCKS_PER_SM)
def array_statistics(
    item: Item, ends: Any, sizes: Any, infinity: Any, partials: Pointer, place: int, arrays: Pointer
) -> None:
    """Partial results for several arrays. Array k gets the blocks up to `ends[k]`."""
    block, which, start, step = _own_bursts(item, ends, sizes)
    x, size = pick(arrays, which), pick(sizes, which)
    partial = empty_partial(infinity)
    while start >= 0:
        no_unroll()
        first, count = _burst(x, start, size, infinity)
        partial = _accumulated_burst(
            partial, load_strided(first, BURST, BLOCK, 0, count, math.nan), count, infinity
        )
        start -= step
    reduce_one((partial,), infinity, partials, place + block, 0)


@kernel(blocks_per_sm=2)
def change_statistics(
    item: Item,
    ends: Any,
    sizes: Any,
    infinity: Any,
    partials: Pointer,
    place: int,
    arrays: Pointer,
    earlier: Pointer,
    copies: Pointer,
) -> None:
    """Partial results for the arrays, then for their differences from `earlier`."""
    block, which, start, step = _own_bursts(item, ends, sizes)
    x, old, size = pick(arrays, which), pick(earlier, which), pick(sizes, which)
    values = changes = empty_partial(infinity)
    while start >= 0:
        no_unroll()
        first, count = _burst(x, start, size, infinity)
        now = load_strided(first, BURST, BLOCK, 0, count, math.nan)
        before = load_strided(
            _burst(old, start, size, infinity)[0], BURST, BLOCK, 0, count, math.nan
        )
        if copies is not None:
            store_strided(
                _burst(pick(copies, which), start, size, infinity)[0], now, BLOCK, 0, count
            )
        values = _accumulated_burst(values, now, count, infinity)
        changes = _accumulated_burst(changes, now - before, count, infinity)
        start -= step
    _reduce_two((values, changes), infinity, partials, place + block, ends[-1])


@kernel()
def combine_partials(item: Item, bounds: Pointer, partials: Pointer, table: Pointer) -> None:
    """Block k combines the partial results from `bounds[k]` to `bounds[k + 1]` into row k."""
    row = block_of(item)
    low, high, total, squares, bad = math.inf, -math.inf, 0.0, 0.0, 0.0
    i = bounds[row] + cuda.threadIdx.x
    while i < bounds[row + 1]:
        low, high = min(low, partials[i * FIELDS]), max(high, partials[i * FIELDS + 1])
        total += partials[i * FIELDS + 2]
        squares += partials[i * FIELDS + 3]
        bad += partials[i * FIELDS + 4]
        i += cuda.blockDim.x
    reduce_one(((low, high, total, squares, bad),), math.inf, table, row, 0)
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        table[row * FIELDS + _TIME] = partials[(bounds[row + 1] - 1) * FIELDS + _TIME]
