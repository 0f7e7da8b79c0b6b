"""Contractions for any GPU, either type and the simulator, and the sum of split results."""

from typing import Any

import numpy as np

from vlnn.cuda.conv.addressing import assign, divide, inside, locate, steps_of
from vlnn.cuda.conv.contraction import Axis, Contraction, View
from vlnn.cuda.conv.epilogue import finished
from vlnn.cuda.conv.layout import Share
from vlnn.cuda.intrinsics import cuda, device_function
from vlnn.cuda.kernel import Kernel, Pointer, kernel, specialised

_RUN = 32  # terms summed in the data's type before they join a float64 total
_STEPS_IN_A_RUN = 8
_ADDENDS_IN_FLIGHT = 8


@device_function
def _store(
    out: Any, view: View, base: int, row: Any, column: Any, value: Any, steps: Any, real: Any
) -> None:
    """`row` and `column` are points."""
    if inside(view, row[1] + column[1], row[2] + column[2]):
        offset = base + row[0] + column[0]
        out[offset] = finished(real(value), steps, offset, real)


@specialised
def direct_kernel(real: Any, threads: int) -> Kernel:
    """One thread for each result: for narrow groups and tiny problems, where tiles are empty."""

    @kernel(threads, blocks_per_multiprocessor=2)
    def conv_direct(
        left: Pointer,
        right: Pointer,
        out: Pointer,
        steps: Pointer,
        problem: Contraction,
        share: Share,
    ) -> None:
        depth, first_item = problem.left.second, cuda.blockIdx.x * threads + cuda.threadIdx.x
        for item in range(first_item, share.items, cuda.gridDim.x * threads):
            split, row, group, column = assign(share, item)
            row_offset, row_y, row_x = locate(problem.left.first, row)
            row_offset += group * problem.left.group_offset
            column_offset, column_y, column_x = locate(problem.right.first, column)
            column_offset += group * problem.right.group_offset
            k, remaining = steps_of(share, split)
            total = 0.0
            while remaining > 0:
                run = min(depth.inner_size.value - divide(k, depth.inner_size)[1], remaining, _RUN)
                a_at, a_y, a_x = locate(depth, k)
                b_at, b_y, b_x = locate(problem.right.second, k)
                a_step, b_step = depth.inner, problem.right.second.inner
                part = real(0)
                for i in range(run):
                    a = b = real(0)
                    y, x = row_y + a_y + i * a_step.y, row_x + a_x + i * a_step.x
                    if inside(problem.left, y, x):
                        a = left[row_offset + a_at + i * a_step.offset]
                    y, x = column_y + b_y + i * b_step.y, column_x + b_x + i * b_step.x
                    if inside(problem.right, y, x):
                        b = right[column_offset + b_at + i * b_step.offset]
                    part += a * b
                total += np.float64(part)
                k, remaining = k + run, remaining - run
            base = split * share.split_offset + group * problem.out.group_offset
            points = locate(problem.out.first, row), locate(problem.out.second, column)
            _store(out, problem.out, base, points[0], points[1], total, steps, real)

    return conv_direct


@specialised
def tiled_kernel(real: Any, side: int) -> Kernel:
    """`side` x `side` threads, each with 4 x 4 results, over operands staged in shared memory."""
    span = 4 * side
    pitch = span + 1  # spreads a step's stores over the banks

    @device_function
    def stage(source: Any, view: View, points: Any, k: int, tile: Any) -> None:
        line, lane = divmod(cuda.threadIdx.x, side)
        offset, y, x = locate(view.second, k + lane)
        for i in range(4):
            at, value = line + side * i, real(0)
            if inside(view, points[at, 1] + y, points[at, 2] + x):
                value = source[points[at, 0] + offset]
            tile[lane, at] = value

    @device_function
    def aim(axis: Axis, first: int, base: int, points: Any) -> None:
        for at in range(cuda.threadIdx.x, span, side * side):
            offset, points[at, 1], points[at, 2] = locate(axis, first + at)
            points[at, 0] = base + offset

    @kernel(side * side)
    def conv_tiled(
        left: Pointer,
        right: Pointer,
        out: Pointer,
        steps: Pointer,
        problem: Contraction,
        share: Share,
    ) -> None:
        rows = cuda.shared.array((span, 3), np.int64)
        columns = cuda.shared.array((span, 3), np.int64)
        a = cuda.shared.array((side, pitch), real)
        b = cuda.shared.array((side, pitch), real)
        part = cuda.local.array(16, real)
        total = cuda.local.array(16, np.float64)
        line, lane = divmod(cuda.threadIdx.x, side)
        for item in range(cuda.blockIdx.x, share.items, cuda.gridDim.x):
            split, row_tile, group, column_tile = assign(share, item)
            aim(problem.left.first, row_tile * span, group * problem.left.group_offset, rows)
            aim(
                problem.right.first, column_tile * span, group * problem.right.group_offset, columns
            )
            for i in range(16):
                part[i] = total[i] = 0
            first, count = steps_of(share, split)
            cuda.syncthreads()
            for step in range(count):
                stage(left, problem.left, rows, (first + step) * side, a)
                stage(right, problem.right, columns, (first + step) * side, b)
                cuda.syncthreads()
                for k in range(side):
                    for i in range(16):
                        part[i] += a[k, line + side * (i >> 2)] * b[k, lane + side * (i & 3)]
                cuda.syncthreads()
                if step % _STEPS_IN_A_RUN == _STEPS_IN_A_RUN - 1 or step == count - 1:
                    for i in range(16):
                        total[i] += part[i]
                        part[i] = 0
            aim(problem.out.first, row_tile * span, 0, rows)
            aim(problem.out.second, column_tile * span, 0, columns)
            cuda.syncthreads()
            base = split * share.split_offset + group * problem.out.group_offset
            for i in range(16):
                row, column = rows[line + side * (i >> 2)], columns[lane + side * (i & 3)]
                _store(out, problem.out, base, row, column, total[i], steps, real)
            cuda.syncthreads()

    return conv_tiled


@specialised
def finishing_kernel(real: Any, threads: int) -> Kernel:
    """Adds up the splits in order, one thread for each result, and applies the epilogue."""

    @kernel(threads)
    def conv_finish(
        partial: Pointer, out: Pointer, steps: Pointer, view: View, share: Share, pitch: int
    ) -> None:
        first_item = cuda.blockIdx.x * threads + cuda.threadIdx.x
        for item in range(first_item, share.items, cuda.gridDim.x * threads):
            _, row, group, column = assign(share, item)
            at = (group * view.first.length + row) * pitch + column
            total = 0.0
            for split in range(share.steps):
                total += np.float64(partial[at + split * share.split_offset])
            points = locate(view.first, row), locate(view.second, share.first_column + column)
            _store(out, view, group * view.group_offset, points[0], points[1], total, steps, real)

    return conv_finish


@specialised
def summing_kernel(threads: int) -> Kernel:
    """Like `finishing_kernel`, for float32 addends that each lie just as the result does.

    Each result has 2**`sharing` threads, so that a small one with many addends fills the GPU too.
    """

    @kernel(threads)
    def conv_sum(
        partial: Pointer, out: Pointer, steps: Pointer, count: int, addends: int, sharing: int
    ) -> None:
        sums = cuda.shared.array(threads, np.float64)
        parts = cuda.local.array(_ADDENDS_IN_FLIGHT, np.float32)
        thread, span = cuda.threadIdx.x, threads >> sharing
        item = cuda.blockIdx.x * span + (thread & (span - 1))
        total, first = 0.0, (thread << sharing) // threads
        while first < addends and item < count:
            for i in range(_ADDENDS_IN_FLIGHT):
                addend = first + (i << sharing)
                parts[i] = partial[addend * count + item] if addend < addends else np.float32(0)
            for i in range(_ADDENDS_IN_FLIGHT):
                total += np.float64(parts[i])
            first += _ADDENDS_IN_FLIGHT << sharing
        if sharing:
            sums[thread] = total
            cuda.syncthreads()
        if thread < span and item < count:
            for other in range(1, 1 << sharing):
                total += sums[thread + other * span]
            out[item] = finished(np.float32(total), steps, item, np.float32)

    return conv_sum
