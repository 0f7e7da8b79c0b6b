"""Kernels that find the range, sum, sum of squares and non-finite count of arrays.

Each block leaves one *tally* of its share, and `fold_tallies` later combines those of many arrays
at once, in a fixed order. Sums are kept in float64, where no float32 square overflows or vanishes.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vlnn.cuda.arguments import Prepared
from vlnn.cuda.divisors import Divisor, divisor
from vlnn.cuda.driver import Limits
from vlnn.cuda.elementwise import read_moments
from vlnn.cuda.intrinsics import SIMULATED, cuda, device_function, ptx
from vlnn.cuda.kernel import Packs, Pointer, kernel
from vlnn.cuda.packs.arithmetic import (
    advance,
    as_float64,
    deal,
    fma,
    join,
    lane_count,
    lane_max,
    lane_min,
    lane_sum,
    like,
    number,
    pick,
    pointer_like,
    push,
    read_run,
    repeat,
    single,
    singles,
    split,
    where,
    write_run,
)
from vlnn.cuda.packs.items import Launcher, divide, keep_rolled, narrow, per_item, unrolled
from vlnn.cuda.packs.teams import (
    BLOCK,
    BLOCK_SHIFT,
    WARP,
    WARP_SHIFT,
    WARPS,
    shared_memory,
    warp_max,
    warp_sum,
)

FIELDS = 6  # as `vlnn.base.backend.Meter.read` lists them
BURST = 16  # loads that a thread has in flight
RESIDENT = 3  # blocks on a multiprocessor
NORMALISE, ADD, RECTIFY, GATE = 1, 2, 4, 8

_TIME = FIELDS - 1
_LEAST_PACKS = 4  # for each thread, before another block is worth its tallies
# Long-lived blocks drift apart, and leave memory idle at the end. So a large tensor gets waves.
_WAVE_PACKS, _MOST_WAVES = 16, 8
_BURST_SHIFT = BLOCK_SHIFT + BURST.bit_length() - 1
_CLOCK_BITS = (1 << 52) - 1  # what a float64 holds exactly

_nanoseconds = ptx("mov.u64 $0, %globaltimer;", "l", twin=time.perf_counter_ns)


@device_function
def _seconds() -> float:
    return (_nanoseconds() & _CLOCK_BITS) * 1e-9


@device_function
def _block(item: int) -> int:
    """In the simulator, one block plays them all in turn."""
    return item // cuda.blockDim.x if SIMULATED else cuda.blockIdx.x


@device_function
def _blank(infinity: Any) -> Any:
    return infinity, -infinity, 0.0, 0.0, narrow(0)


@device_function
def _noted(tally: Any, pack: Any, infinity: Any) -> Any:
    low, high, total, squares, bad = tally
    wide = as_float64(pack)
    added = lane_sum(wide * wide)
    summed = lane_sum(wide)
    if added < math.inf:  # one test shows that every lane is finite
        low, high = min(low, lane_min(pack)), max(high, lane_max(pack))
        return low, high, total + summed, squares + added, bad
    left = narrow(lane_count(pack))
    while left:
        keep_rolled()
        value = number(pack)
        if abs(value) < infinity:
            low, high, exact = min(low, value), max(high, value), np.float64(value)
            total, squares = total + exact, squares + exact * exact
        else:
            bad = narrow(bad + 1)
        pack, left = push(pack, singles(pack)[0]), narrow(left - 1)
    return low, high, total, squares, bad


@functools.cache
def _publisher(count: int) -> Callable[..., None]:
    """Gives `publish(own, infinity, tallies, place, apart)`, which all the threads must call.

    It combines their tuples of `count` tallies, and writes those `apart` from each other. One warp
    finds the range of each, as the maxima of the values and their negatives, and another its sums.
    """
    make_board = shared_memory(count * _TIME * BLOCK * 8)

    @unrolled(count)
    def post(k: int, board: Packs, given: Any) -> Packs:
        own, model = given
        low, high, total, squares, bad = pick(own, k)
        me, extremes = cuda.threadIdx.x, join(single(-low), single(high))
        board[me], board[BLOCK + me], board[2 * BLOCK + me] = total, squares, bad
        pointer_like(advance(board, 3 * BLOCK), model)[me] = extremes
        return advance(board, _TIME * BLOCK)

    @device_function
    def publish(own: Any, infinity: Any, tallies: Pointer, place: int, apart: int) -> None:
        board, lane = make_board(single(0.0)), cuda.threadIdx.x & WARP - 1
        model = repeat(single(infinity), 2)
        post(board, (own, model))
        cuda.syncthreads()
        warp = cuda.threadIdx.x >> WARP_SHIFT
        if warp >= 2 * count:
            return
        board = advance(board, (warp >> 1) * _TIME * BLOCK)
        row = (place + (warp >> 1) * apart) * FIELDS
        if warp & 1:
            ranges = pointer_like(advance(board, 3 * BLOCK), model)
            lows, highs = deal(_column(ranges, lane), 2)
            extremes = warp_max(join(single(lane_max(lows)), single(lane_max(highs))))
            if lane == 0:
                tallies[row], tallies[row + 1] = -number(extremes), number(singles(extremes)[1])
                tallies[row + _TIME] = _seconds()
        else:
            sums = join(_column_sum(board, lane), _column_sum(board, BLOCK + lane))
            sums = warp_sum(join(sums, _column_sum(board, 2 * BLOCK + lane)))
            total, squares, bad = singles(sums)
            if lane == 0:
                tallies[row + 2], tallies[row + 3] = number(total), number(squares)
                tallies[row + 4] = number(bad)

    return publish


@device_function
def _column(board: Packs, first: int) -> Any:
    """What one thread of each warp posted."""
    return read_run(advance(board, first), WARPS, WARP, 0, WARPS, 0)


@device_function
def _column_sum(board: Packs, first: int) -> Any:
    return single(lane_sum(_column(board, first)))


_publish_one, _publish_two = _publisher(1), _publisher(2)


@device_function
def _share(item: int, ends: Any, sizes: Any) -> tuple[int, int, int, int]:
    """This thread's block and array, its last burst's first element, and the step between bursts.

    The walk starts from the end, which is still in the cache if the array was just written.
    """
    block, which, first = narrow(_block(item)), narrow(0), narrow(0)
    for end in ends:
        if block >= narrow(end):
            which, first = narrow(which + 1), narrow(end)
    burst = (pick(sizes, which) - 1 >> _BURST_SHIFT) - (block - first)
    start = (burst << _BURST_SHIFT) + cuda.threadIdx.x
    return block, which, start, narrow(pick(ends, which) - first) << _BURST_SHIFT


@device_function
def _burst(x: Pointer, start: int, size: int, infinity: Any) -> tuple[Packs, int]:
    """Where a thread's burst begins, and how many of its elements exist."""
    first = advance(pointer_like(x, single(infinity)), start)
    return first, narrow(min(size - start + BLOCK - 1 >> BLOCK_SHIFT, BURST))


@device_function
def _noted_burst(tally: Any, values: Any, count: int, infinity: Any) -> Any:
    """NaN stands for the elements that do not exist."""
    low, high, total, squares, bad = _noted(tally, values, infinity)
    return low, high, total, squares, narrow(bad + count - BURST)


@per_item(resident=RESIDENT)
def tally_arrays(
    item: int, ends: Any, sizes: Any, infinity: Any, tallies: Pointer, place: int, arrays: Pointer
) -> None:
    """Array k has the blocks up to `ends[k]`."""
    block, which, start, step = _share(item, ends, sizes)
    x, size = pick(arrays, which), pick(sizes, which)
    tally = _blank(infinity)
    while start >= 0:
        keep_rolled()
        first, count = _burst(x, start, size, infinity)
        tally = _noted_burst(
            tally, read_run(first, BURST, BLOCK, 0, count, math.nan), count, infinity
        )
        start -= step
    _publish_one((tally,), infinity, tallies, place + block, 0)


@per_item(resident=2)
def tally_changes(
    item: int,
    ends: Any,
    sizes: Any,
    infinity: Any,
    tallies: Pointer,
    place: int,
    arrays: Pointer,
    earlier: Pointer,
    copies: Pointer,
) -> None:
    """The tallies of all the arrays, followed by those of their differences from `earlier`."""
    block, which, start, step = _share(item, ends, sizes)
    x, old, size = pick(arrays, which), pick(earlier, which), pick(sizes, which)
    values = changes = _blank(infinity)
    while start >= 0:
        keep_rolled()
        first, count = _burst(x, start, size, infinity)
        now = read_run(first, BURST, BLOCK, 0, count, math.nan)
        before = read_run(_burst(old, start, size, infinity)[0], BURST, BLOCK, 0, count, math.nan)
        if copies is not None:
            write_run(_burst(pick(copies, which), start, size, infinity)[0], now, BLOCK, 0, count)
        values = _noted_burst(values, now, count, infinity)
        changes = _noted_burst(changes, now - before, count, infinity)
        start -= step
    _publish_two((values, changes), infinity, tallies, place + block, ends[-1])


class Sections(NamedTuple):
    """Runs of `span` packs. Each has a group of blocks, and a thread's packs are `step` apart.

    That is a whole number of pixels, so the thread keeps to the same channels.
    """

    packs: int
    span: int
    blocks: int
    group: Divisor
    step: Divisor
    width: Divisor  # packs in a pixel


@device_function
def _own_packs(item: int, sections: Sections) -> tuple[int, int, int]:
    """A thread's first pack, their number, and their column."""
    section, member = divide(_block(item), sections.group)
    offset, step = (member << BLOCK_SHIFT) + cuda.threadIdx.x, sections.step.value
    first = section * sections.span + offset
    room = min((section + 1) * sections.span, sections.packs) - first if offset < step else 0
    count = divide(max(room, 0) + step - 1, sections.step)[0]
    return first, narrow(count), divide(offset, sections.width)[1]


@device_function
def _noted_in_turn(own: Any, pack: Any, infinity: Any) -> Any:
    """In the first of some tallies, which then goes to the back."""
    return own[1:] + (_noted(own[0], pack, infinity),)  # noqa: RUF005


def _stages(steps: int) -> int:
    return 1 + (steps & ~GATE).bit_count()


def _resident(steps: int) -> int:
    return 3 if steps & NORMALISE or _stages(steps) > 2 else 4


@functools.cache
def _chain(steps: int) -> Launcher:
    """Built for each set of steps, since every tally takes seven registers."""
    stages, depth = _stages(steps), 2 if steps & (ADD | GATE) else 4  # four loads in flight
    publish = _publisher(stages)

    @device_function
    def load(x: Packs, other: Packs, first: int, step: int, count: int) -> Any:
        values = others = read_run(advance(x, first), depth, step, 0, count, 0)
        if steps & (ADD | GATE):
            others = read_run(advance(other, first), depth, step, 0, count, 0)
        return split(values, depth), split(others, depth)

    @unrolled(depth)
    def apply_steps(k: int, own: Any, given: Any) -> Any:
        (values, others), count, (mean, scale, shift), leak, infinity, y, step = given
        if k >= count:
            return own
        value, other = pick(values, k), pick(others, k)
        own = _noted_in_turn(own, value, infinity)
        if steps & NORMALISE:
            value = fma(value - mean, scale, shift)
            own = _noted_in_turn(own, value, infinity)
        if steps & ADD:
            value = value + other
            own = _noted_in_turn(own, value, infinity)
        if steps & RECTIFY:
            signs = other if steps & GATE else value
            value = where(signs > 0, value, like(value, 0) if leak == 0 else value * leak)
            own = _noted_in_turn(own, value, infinity)
        y[k * step] = value
        return own

    @per_item(resident=_resident(steps), variant=(steps,))
    def tally_chain(
        item: int,
        sections: Sections,
        infinity: Any,
        tallies: Pointer,
        place: int,
        x: Packs,
        gain: Packs,
        offset: Packs,
        moments: Packs,
        other: Packs,
        leak: Any,
        y: Packs,
    ) -> None:
        first, count, column = _own_packs(item, sections)
        step = narrow(sections.step.value)
        loaded = load(x, other, first, step, count)
        mean = scale = shift = like(x, 0)
        if steps & NORMALISE:
            mean, sigma = read_moments(moments, column)
            scale, shift = gain[column] / sigma, offset[column]
        blank = _blank(infinity)
        own = (blank, blank, blank, blank)[:stages]
        while True:
            keep_rolled()
            given = loaded, count, (mean, scale, shift), leak, infinity, advance(y, first), step
            own = apply_steps(own, given)
            first, count = first + depth * step, narrow(count - depth)
            if count <= 0:
                break
            loaded = load(x, other, first, step, count)
        publish(own, infinity, tallies, place + _block(item), sections.blocks)

    return tally_chain


@functools.lru_cache(maxsize=1024)
def plan_chain(
    limits: Limits, packs: int, width: int, steps: int
) -> tuple[Launcher, int, Prepared]:
    """The kernel, its blocks, and its first argument.

    It is `elementwise.epilogue_steps`, with the tallies of `x` and of what each step gives. `other`
    is the residual; or under GATE, which makes this a ReLU's backward pass, its input.
    """
    wave = limits.multiprocessors * _resident(steps)
    group = max(min(-(-packs // (_LEAST_PACKS * BLOCK)), wave), -(-width // BLOCK))
    step = group * BLOCK // width * width
    waves = max(min(packs // (_WAVE_PACKS * step), _MOST_WAVES), 1)
    span = -(-packs // (waves * step)) * step
    sections = Sections(packs, span, waves * group, *map(divisor, (group, step, width)))
    return _chain(steps), waves * group, Prepared(sections)


@kernel(threads=1)
def note_time(tallies: Pointer, place: int) -> None:
    for field in range(FIELDS):
        tallies[place * FIELDS + field] = _seconds()


@per_item()
def fold_tallies(item: int, bounds: Pointer, tallies: Pointer, table: Pointer) -> None:
    """Block k combines the tallies from `bounds[k]` to `bounds[k + 1]` into row k."""
    row = _block(item)
    low, high, total, squares, bad = math.inf, -math.inf, 0.0, 0.0, 0.0
    i = bounds[row] + cuda.threadIdx.x
    while i < bounds[row + 1]:
        low, high = min(low, tallies[i * FIELDS]), max(high, tallies[i * FIELDS + 1])
        total += tallies[i * FIELDS + 2]
        squares += tallies[i * FIELDS + 3]
        bad += tallies[i * FIELDS + 4]
        i += cuda.blockDim.x
    _publish_one(((low, high, total, squares, bad),), math.inf, table, row, 0)
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        table[row * FIELDS + _TIME] = tallies[(bounds[row + 1] - 1) * FIELDS + _TIME]
