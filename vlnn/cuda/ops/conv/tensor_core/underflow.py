"""Recomputes in float32 the results that underflow in fp16 may have spoilt.

The 64 values of a row or column in one K step share a scale, and fp16 holds each to within 2**-39
of the largest. So a value far below the largest is *inexact*. That is harmless unless the other
operand is large, or alone non-zero, at just that place, as when channels differ in scale by 1e8.

1. In the main loop, each thread keeps a bound on the error from inexact values.
2. After the loop, a result that is large beside its bound stands. Any other is a *suspect*.
3. The warp sums a suspect again from the original operands. It stops early if part of the sum is
   large beside the bound, since the result is then small only by cancellation.

A filter gradient sums over sparse data, so a few of its results are tiny beside all the others as
a matter of course. There, suspects count only if they are most of the warp's results, or if half a
column's worth of them had inexact values in both operands.

A thread's `bounds` are words of two bf16 numbers:

    bounds[0]      the largest magnitude in each of the thread's two rows
    bounds[1]      for each row, a sign bit that is set if it had an inexact value
    bounds[2 + i]  for column 32 * i + lane, its 1-norm and the sum of its errors
"""

import functools
from typing import Any

import numpy as np

from vlnn.cuda.lang.indexing import int32, no_unroll
from vlnn.cuda.lang.intrinsics import cuda, device_function, ptx
from vlnn.cuda.ops.conv import access
from vlnn.cuda.ops.conv.addressing import inside, k_index, k_steps_of, locate32, work_tile32
from vlnn.cuda.ops.conv.gemm import Gemm, Matrix
from vlnn.cuda.ops.conv.layout import PackedTile, TileSchedule
from vlnn.cuda.ops.conv.tensor_core.split_fp16 import (
    ABSOLUTE_ERROR,
    SCALED_MAGNITUDE,
    tolerance,
    unpack_bf16,
)

_SIGNS = 0x80008000
_LARGEST = np.finfo(np.float32).max

_pack_bf16 = ptx("cvt.rn.bf16x2.f32 $0, $2, $1;", "r", "ff", pure=True)
_add_bf16 = ptx(
    "{.reg .b32 ones; mov.b32 ones, 0x3F803F80; fma.rn.bf16x2 $0, $1, ones, $2;}",
    "r",
    "rr",
    pure=True,
)
_max_bf16 = ptx("max.bf16x2 $0, $1, $2;", "r", "rr", pure=True)
_word_from_lane = ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "r", "rr")
_word_across = ptx("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "r", "rr")
_float_across = ptx("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "f", "fr")
_thread = ptx("mov.u32 $0, %tid.x;", "r")  # not pure, so nothing is hoisted into the main loop
_ballot = ptx("{.reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;}", "r", "r")
_warp_sum = ptx("redux.sync.add.s32 $0, $1, -1;", "r", "r")
_warp_or = ptx("redux.sync.or.b32 $0, $1, -1;", "r", "r")
_warp_max = ptx("redux.sync.max.s32 $0, $1, -1;", "r", "r")
_highest_bit = ptx("bfind.u64 $0, $1;", "r", "l", pure=True)  # -1 if there is none
_select_word, _select_float = (
    ptx("{.reg .pred p; setp.eq.s32 p, $1, $2; selp.b32 $0, $3, $4, p;}", kind, "rr" + 2 * kind)
    for kind in "rf"
)
"""select(i, j, a, b): a if i == j, else b. Indexing by a variable would move an array to memory."""


def column_bound(planes: int) -> Any:
    """For the packing kernel, in which eight threads have eight values each of a column's step."""
    smallest_exact = np.float32(ABSOLUTE_ERROR / tolerance(planes))

    @device_function
    def bound(values: Any, scale: Any) -> int:
        norm = error = np.float32(0)
        for i in range(8):
            magnitude = abs(values[i])
            norm += magnitude
            if magnitude < smallest_exact * scale:
                error += min(magnitude, ABSOLUTE_ERROR * scale)
        word = _pack_bf16(norm, error)
        for i in range(3):
            word = _add_bf16(word, _word_across(word, 1 << i))
        return word

    return bound


def bounds_updater(tile: PackedTile) -> Any:
    """update(bounds, the rows' largest and smallest non-zero magnitudes in a step, its stage)."""
    slabs, bounds_at = tile.columns // 32, tile.bounds_at
    ratio = np.float32(SCALED_MAGNITUDE * tolerance(tile.planes) / ABSOLUTE_ERROR)
    margins_of = ptx(  # smallest * ratio - largest, which is negative if a value is inexact
        f"""{{.reg .b32 ratio, negated;
        mov.b32 ratio, {(int(ratio.view(np.uint32)) >> 16) * 0x10001};
        neg.bf16x2 negated, $1;
        fma.rn.bf16x2 $0, $2, ratio, negated;}}""",
        "r",
        "rr",
        pure=True,
    )

    @device_function
    def update(bounds: Any, largest: int, smallest: int, stage: int) -> None:
        bounds[0] = _max_bf16(bounds[0], largest)
        bounds[1] |= margins_of(largest, smallest)
        for i in range(slabs):
            word = access.read_word(stage + bounds_at + 4 * (32 * i + (cuda.threadIdx.x & 31)))
            bounds[2 + i] = _add_bf16(bounds[2 + i], word)

    return update


@functools.cache
def _threshold(planes: int) -> Any:
    """threshold(bounds[0], bounds[1], a row, a column's bounds): how large their result must be."""
    margin = np.float32(1 / tolerance(planes))
    row_error = np.float32(ABSOLUTE_ERROR / SCALED_MAGNITUDE * margin)

    @device_function
    def threshold(peaks: int, inexact: int, r: int, column: int) -> Any:
        peak, (norm, error) = unpack_bf16(peaks)[r], unpack_bf16(column)
        weight = peak * row_error if inexact & (0x8000 << 16 * r) else np.float32(0)
        return weight * norm + peak * (error * margin)

    return threshold


@functools.cache
def _threshold_finder(tile: PackedTile) -> Any:
    """find(thresholds, bounds, lane, u): how large the results of a lane's 2x4 block u must be."""
    slabs, threshold = tile.columns // 32, _threshold(tile.planes)

    @device_function
    def find(thresholds: Any, bounds: Any, lane: int, u: int) -> None:
        peaks = _word_from_lane(bounds[0], lane)
        inexact, words = _word_from_lane(bounds[1], lane), bounds[2]
        for i in range(1, slabs):
            words = _select_word(i, u >> 1, bounds[2 + i], words)
        for e in range(4):
            column = _word_from_lane(words, 16 * (u & 1) + 4 * (lane & 3) + e)
            for r in range(2):
                thresholds[r, e] = threshold(peaks, inexact, r, column)

    return find


@device_function
def _below(values: Any, first: int, thresholds: Any) -> Any:
    """A bit for each value of a 2x4 block. A threshold that overflowed takes in NaN too."""
    bits = np.int64(0)
    for r in range(2):
        for e in range(4):
            if min(abs(values[r, first + e]), _LARGEST) < thresholds[r, e]:
                bits |= 1 << 4 * r + e
    return bits


def suspect_finder(tile: PackedTile) -> Any:
    """find(total, bounds, gemm): whether the warp has suspects; a bit for each of this thread's."""
    slabs, blocks, find_thresholds = tile.columns // 32, tile.columns // 16, _threshold_finder(tile)

    threshold = _threshold(tile.planes)

    @device_function
    def all_stand(total: Any, bounds: Any) -> bool:
        """The usual case, at a fifth of the cost: each row passes the worst column's threshold."""
        worst = bounds[2]
        for i in range(1, slabs):
            worst = _max_bf16(worst, bounds[2 + i])
        worst = _warp_max(worst & 0xFFFF) | _warp_max(worst >> 16 & 0xFFFF) << 16
        doubtful = False
        for r in range(2):
            least = _LARGEST
            for c in range(4 * blocks):
                least = min(least, abs(total[r, c]))
            doubtful |= not least >= threshold(bounds[0], bounds[1], r, worst)  # it may be NaN
        return not _ballot(doubtful)

    @device_function
    def in_wgrad(suspects: int, total: Any, bounds: Any, gemm: Gemm, lane: int) -> Any:
        rows = (0x0F if bounds[1] & 0x8000 else 0) | (0xF0 if bounds[1] & 0x80000000 else 0)
        both_inexact, non_zero = np.int64(0), np.int64(0)
        for u in range(blocks):
            columns = _ballot(bounds[2 + (u >> 1)] >> 16) >> 16 * (u & 1) + 4 * (lane & 3) & 0xF
            both_inexact |= (columns * 0x11 & rows) << 8 * u
            for i in range(8):
                non_zero |= (total[i >> 2, 4 * u + (i & 3)] != 0) << 8 * u + i
        if _warp_sum(cuda.popc(suspects) - cuda.popc(non_zero & ~suspects)) > 0:
            return suspects
        line = min(16, gemm.a.rows.length, gemm.b.rows.length)
        enough = 2 * _warp_sum(cuda.popc(suspects & both_inexact)) >= line
        return suspects & both_inexact if enough else 0

    @device_function
    def find(total: Any, bounds: Any, gemm: Gemm) -> tuple[bool, Any]:
        suspects, thresholds = np.int64(0), cuda.local.array((2, 4), np.float32)
        inexact = bounds[1] & _SIGNS
        for i in range(slabs):
            inexact |= bounds[2 + i] >> 16
        if not _ballot(inexact):
            return False, suspects
        for i in range(2):
            bounds[1] |= _word_across(bounds[1], 1 << i)
        if all_stand(total, bounds):
            return False, suspects
        lane = _thread() & 31
        for u in range(blocks):
            find_thresholds(thresholds, bounds, lane, u)
            suspects |= _below(total, 4 * u, thresholds) << 8 * u
        if gemm.is_wgrad and _ballot(suspects != 0):
            suspects = in_wgrad(suspects, total, bounds, gemm, lane)
        return _ballot(suspects != 0) != 0, suspects

    return find


@device_function
def _load(matrix: Matrix, base: int, row: int, k: Any) -> tuple[Any, bool]:
    """An element, and whether it lies inside the image. `k` is a coordinate."""
    offset, y, x = locate32(matrix.rows, row)
    y, x = np.int32(y + k[1]), np.int32(x + k[2])
    value = access.load_one(base + 4 * (offset + k[0]), y, x, matrix.height, matrix.width)
    return value, inside(matrix, y, x)


@device_function
def _recompute(
    sums: Any, thresholds: Any, suspects: int, gemm: Gemm, schedule: TileSchedule, block: Any
) -> bool:
    """The warp sums a 2x4 block of results. Gives False if the `suspects` prove large enough."""
    a_at, b_at, split, first_row, first_column = block
    step, count = k_steps_of(schedule, split)
    first, halves, done, lane = int32(2 * step), int32(2 * count), int32(0), _thread() & 31
    for e in range(4):
        sums[0, e] = sums[1, e] = 0
    while done < halves and suspects:
        no_unroll()
        # Start at a middle tap, since the outer ones may be padding, and wrap around.
        turn = int32(done + (min(int32(schedule.taps.value), halves >> 1) & -2))
        half = int32(first + (turn if turn < halves else turn - halves))
        k = k_index(schedule, half >> 1, 32 * (half & 1) + lane)
        in_a, in_b = locate32(gemm.a.columns, k), locate32(gemm.b.columns, k)
        upper = _load(gemm.a, a_at, first_row, in_a)[0]
        lower = _load(gemm.a, a_at, first_row + 1, in_a)[0]
        for e in range(4):
            value, present = _load(gemm.b, b_at, first_column + e, in_b)
            masked = (gemm.masks_taps != 0) & (not present)
            sums[0, e] += _select_float(masked, 1, 0, upper * value)
            sums[1, e] += _select_float(masked, 1, 0, lower * value)
        suspects &= ~_warp_or(~_below(sums, 0, thresholds))
        done = int32(done + 1)
    for i in range(5):
        for e in range(4):
            sums[0, e] += _float_across(sums[0, e], 1 << i)
            sums[1, e] += _float_across(sums[1, e], 1 << i)
    return suspects != 0


@device_function
def _reached(gemm: Gemm, first_row: int, first_column: int, lane: int) -> int:
    """A bit for each result of a 2x4 block that lies inside the image, within reach of a tap."""
    row = locate32(gemm.out.rows, first_row + (lane >> 2 & 1))
    column = locate32(gemm.out.columns, first_column + (lane & 3))
    y, x = row[1] + column[1], row[2] + column[2]
    return _ballot(inside(gemm.out, y, x) & (y < gemm.reached_height) & (x < gemm.reached_width))


def repairer(tile: PackedTile, block_m: int, masks_taps: bool) -> Any:
    """repair(total, bounds, suspects, gemm, schedule, the work tile, the addresses of A and B)."""
    blocks, block_n, find_thresholds = tile.columns // 16, tile.columns, _threshold_finder(tile)

    @device_function
    def repair(
        total: Any,
        bounds: Any,
        suspects: int,
        gemm: Gemm,
        schedule: TileSchedule,
        work: int,
        at: Any,
    ) -> None:
        thresholds = cuda.local.array((2, 4), np.float32)
        sums, thread = cuda.local.array((2, 4), np.float32), _thread()
        while True:
            turn = _warp_max(32 * (_highest_bit(suspects) >> 3) + (thread & 31))
            if turn < 0:
                break
            lane, u = turn & 31, turn >> 5
            find_thresholds(thresholds, bounds, lane, u)
            split, row_tile, group, column_tile = work_tile32(schedule, work)
            block = (
                at[0] + 4 * group * gemm.a.group_offset,
                at[1] + 4 * group * gemm.b.group_offset,
                split,
                row_tile * block_m + 2 * (((thread & -32) + lane) >> 2),
                schedule.first_column + column_tile * block_n + 16 * u + 4 * (lane & 3),
            )
            in_block = _word_from_lane(suspects >> 8 * u, lane) & 0xFF
            if masks_taps:  # the others are exactly zero, so they would all be summed to the end
                in_block &= _reached(gemm, block[3], block[4], thread & 31)
            replaced = _recompute(sums, thresholds, in_block, gemm, schedule, block)
            # A branch on the lane would make ptxas keep nothing in uniform registers.
            suspects &= ~(np.int64(_select_word(thread & 31, lane, 0xFF, 0)) << 8 * u)
            changed = _select_word(thread & 31, lane, u if replaced else -1, -1)
            for c in range(4 * blocks):
                for r in range(2):
                    total[r, c] = _select_float(c >> 2, changed, sums[r, c & 3], total[r, c])

    return repair
