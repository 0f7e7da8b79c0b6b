"""The GPU's statistics `Collector`. It batches small arrays, and synchronises only in `read`."""

import array as stdlib_array
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vlnn.base.backend import Array, measure_each
from vlnn.base.geometry import Epilogue, ceil_div
from vlnn.cuda.array import contiguous, empty, from_host, gather, zeros
from vlnn.cuda.array.core import dense
from vlnn.cuda.jit.kernel import Kernel
from vlnn.cuda.lang.indexing import vector_width_for
from vlnn.cuda.limits import BLOCK
from vlnn.cuda.ops.bnorm import channel_gradients
from vlnn.cuda.ops.epilogue import HAS_BNORM, flags_of
from vlnn.cuda.ops.statistics import fused, kernels
from vlnn.cuda.ops.statistics.channels import count_active
from vlnn.cuda.replay.cache import ReplayCache, layout_key
from vlnn.cuda.replay.recorder import call_eagerly
from vlnn.cuda.runtime.device import gpu
from vlnn.cuda.runtime.faults import timestamp_marker
from vlnn.cuda.runtime.launch import launch, launch_items

_BATCH = 32  # arrays in one launch
_ALONE_BYTES = 4 << 20  # a larger array is measured at once, while it is still in L2
_WAITING_BYTES = 16 << 20  # the most memory that a queue may keep alive
_SCRATCH_PARTIALS = 1 << 18  # enough for a step of ResNet-50; each further scratch costs launches
_TIMESTAMPS = 256

_replays = ReplayCache(64)

_Task = tuple[int, int, tuple[Array, ...]]
"""A row, a size, and the operands: (array,), (array, earlier) or (array, earlier, copy)."""


class _Queue(list[_Task]):
    nbytes = 0


def _constant(numbers: list[int]) -> Sequence[int]:
    """A launch list keeps this as it is, and NumPy reads it at once. A tuple would be slow."""
    return stdlib_array.array("q", numbers)


def _combined(bounds: Sequence[int], scratch: Array) -> Array:
    """Reduce the partial results between each two bounds to one row."""
    rows = len(bounds) - 1
    part = empty((rows, kernels.FIELDS), np.float64)
    launch_items(
        kernels.combine_partials, 1, rows * BLOCK, from_host(np.array(bounds)), scratch, part
    )
    return part


class GpuCollector:
    def __init__(self) -> None:
        self._device = gpu()
        self._count = 0
        self.fused_rows: Sequence[int] = ()
        self._queues: dict[tuple[np.dtype, int], _Queue] = {}
        self._scratch: Array = None
        # The partial results of `_rows[k]` lie in the scratch from `_bounds[k]` to the next bound.
        self._rows: list[int] = []
        self._bounds = [0]
        self._combined: list[tuple[Any, Array]] = []
        self._last_timed = -1, 0  # a launch, and the row with the time at which it ended
        self._timestamps: Array = None  # rows that hold only a time, which are `_clock_rows`
        self._clock_rows: list[int] = []

    def measure(self, array: Array) -> int:
        return self._enqueue((dense(array),))

    def measure_change(
        self, array: Array, earlier: Array, keep: bool, spare: Array = None
    ) -> tuple[int, Array]:
        array = dense(array)
        if array.strides != earlier.strides:
            array, earlier = contiguous(array), contiguous(earlier)
        if not keep:
            return self._enqueue((array, earlier)), None
        layout = array.dtype, array.shape, array.strides
        if spare is None or (spare.dtype, spare.shape, spare.strides) != layout:
            room = empty(array.shape, array.dtype)
            spare = room._view(room._owner, room._address, *layout)
        return self._enqueue((array, earlier, spare)), spare

    def measure_many(self, tasks: list[tuple[Any, ...]]) -> list[tuple[int, Array]]:
        """Uses a new collector, so that the launch list does not depend on the row numbers."""

        def compute() -> list[Any]:
            collector = GpuCollector()
            return [measure_each(collector, tasks), *collector.summary()]

        inputs: list[Array] = []
        key = layout_key([*map(len, tasks), *itertools.chain.from_iterable(tasks)], inputs)
        results, count, combined = _replays.run(key, inputs, compute)
        first, self._count = self._count, self._count + count
        self._combined += [(np.add(rows, first), part) for rows, part in combined]
        return [(first + row, copy) for row, copy in results]

    def apply_epilogue(self, x: Array, epilogue: Epilogue) -> Array:
        _, gain, offset, moments, residual, leak = epilogue
        return self._epilogue(flags_of(epilogue), x, (gain, offset, moments), residual, leak or 0)

    def relu_backward(self, x: Array, dy: Array, leak: float) -> Array:
        return self._epilogue(fused.RELU_BACKWARD, dy, (), x, leak)

    def bnorm_backward(
        self, x: Array, dy: Array, gain: Array, moments: Array, frozen: bool
    ) -> tuple[Array, Array, Array]:
        sums, channels = channel_gradients(x, dy, moments), x.shape[-1]
        operands = dy, gain, moments, *sums, x.dtype.type(channels / x.size)
        kernel, blocks_per_sm = fused.bnorm_gradient_with_statistics, fused.GRADIENT_BLOCKS_PER_SM
        return self._launch_fused(kernel, blocks_per_sm, 1, channels, x, *operands), *sums

    count_active = staticmethod(count_active)

    def clock(self) -> int:
        history = self._device.history
        if self._last_timed[0] != history.count:
            if len(self._clock_rows) == _TIMESTAMPS:
                self._close_timestamps()
            if not self._clock_rows:
                self._timestamps = zeros((_TIMESTAMPS, kernels.FIELDS), np.float64)
            launch(timestamp_marker, 1, 0, timestamp=self._timestamps[len(self._clock_rows), -1:])
            self._clock_rows.append(self._count)
            self._last_timed, self._count = (history.count, self._count), self._count + 1
        return self._last_timed[1]

    def flush(self) -> None:
        while self._queues:
            self._launch_queue(self._queues.popitem()[1])

    def summary(self) -> list[Any]:
        """The state, as constants and arrays, from which a new collector can `resume`."""
        self.flush()
        self._combine_partials()
        self._close_timestamps()
        return [self._count, self._combined]

    def resume(self, summary: list[Any]) -> None:
        self._count, self._combined = summary

    def read(self) -> np.ndarray:
        self.summary()
        table = np.zeros((self._count, kernels.FIELDS))
        if self._combined:
            rows, parts = zip(*self._combined, strict=True)
            order = np.concatenate(rows)  # done first, while the GPU is still busy
            table[order] = gather(np.concatenate(parts) if parts[1:] else parts[0])
        return table

    def _epilogue(
        self, flags: int, x: Array, per_channel: tuple[Array, ...], other: Array, leak: float
    ) -> Array:
        """Passes `x` for absent operands, so that fewer variants are compiled."""
        normalises = flags & HAS_BNORM
        build = fused.epilogue_kernel(flags), fused.blocks_per_sm_for(flags), fused.stages_of(flags)
        operands = *(per_channel if normalises else (x, x, x)), x if other is None else other
        channels = x.shape[-1] if normalises else None
        return self._launch_fused(*build, channels, x, *operands, x.dtype.type(leak))

    def _launch_fused(
        self,
        kernel: Kernel,
        blocks_per_sm: int,
        rows: int,
        channels: int | None,
        x: Array,
        *args: Any,
    ) -> Array:
        """Launch a kernel that adds `rows` rows. `channels` is None if all are treated alike."""
        vector_width = vector_width_for(channels or x.size, x.dtype)
        vectors, width = x.size // vector_width, channels // vector_width if channels else 1
        blocks, sections = fused.plan_sections(self._device.limits, vectors, width, blocks_per_sm)
        self.fused_rows = range(self._count, self._count + rows)
        self._count += rows
        place = self._reserve(self.fused_rows, [blocks] * rows)
        y, infinity = empty(x.shape, x.dtype), x.dtype.type(math.inf)
        statistics = infinity, self._scratch, place
        launch_items(kernel, vector_width, blocks * BLOCK, sections, *statistics, x, *args, y)
        self._last_timed = self._device.history.count, self._rows[-1]
        return y

    def _enqueue(self, operands: tuple[Array, ...]) -> int:
        array = operands[0]
        row, size = self._count, array.size
        nbytes, alone = size * array.dtype.itemsize, len(operands) == 1
        self._count += 1 if alone else 2
        if alone and nbytes >= _ALONE_BYTES:
            self._launch_alone(row, size, operands)
            return row
        kind = array.dtype, len(operands)
        queue = self._queues.get(kind) or self._queues.setdefault(kind, _Queue())
        queue.append((row, size, operands))
        queue.nbytes += nbytes
        if len(queue) == _BATCH or queue.nbytes >= _WAITING_BYTES:
            self._launch_queue(self._queues.pop(kind))
        return row

    def _blocks(self, size: int) -> int:
        wanted = ceil_div(size, kernels.BURST * BLOCK)
        return min(wanted, self._device.limits.multiprocessors * kernels.BLOCKS_PER_SM)

    def _launch_alone(self, row: int, size: int, arrays: tuple[Array, ...]) -> None:
        blocks = self._blocks(size)
        self._launch_statistics(
            kernels.array_statistics, (blocks,), (size,), self._reserve([row], [blocks]), arrays
        )

    def _launch_queue(self, tasks: list[_Task]) -> None:
        rows = [row for row, _, _ in tasks]
        blocks = [self._blocks(size) for _, size, _ in tasks]
        padding = _BATCH - len(tasks)  # each length of tuple would be another compiled kernel
        ends = tuple(itertools.accumulate(blocks + [0] * padding))
        _, sizes, operands = zip(*tasks, *[tasks[0]] * padding, strict=True)
        arrays, *others = zip(*operands, strict=True)
        if others:
            place = self._reserve(rows + [row + 1 for row in rows], blocks * 2)
            self._launch_statistics(
                kernels.change_statistics, ends, sizes, place, arrays, *[*others, None][:2]
            )
        else:
            self._launch_statistics(
                kernels.array_statistics, ends, sizes, self._reserve(rows, blocks), arrays
            )

    def _launch_statistics(
        self, kernel: Kernel, ends: Any, sizes: Any, place: int, *arrays: Any
    ) -> None:
        infinity = arrays[0][0].dtype.type(math.inf)
        launch_items(
            kernel, 1, ends[-1] * BLOCK, ends, sizes, infinity, self._scratch, place, *arrays
        )
        self._last_timed = self._device.history.count, self._rows[-1]

    def _reserve(self, rows: Any, counts: list[int]) -> int:
        """Reserve scratch for these rows' partial results, and return where it starts."""
        wanted = sum(counts)
        if self._scratch is None or self._bounds[-1] + wanted > self._scratch.shape[0]:
            self._combine_partials()
            self._scratch = empty((max(wanted, _SCRATCH_PARTIALS), kernels.FIELDS), np.float64)
        place = self._bounds.pop()
        self._rows += rows
        self._bounds += itertools.accumulate(counts, initial=place)
        return place

    def _combine_partials(self) -> None:
        if self._rows:
            part = call_eagerly(_combined, _constant(self._bounds), self._scratch)
            self._combined.append((_constant(self._rows), part))
            self._rows, self._bounds, self._scratch = [], [0], None

    def _close_timestamps(self) -> None:
        if rows := self._clock_rows:
            self._combined.append((_constant(rows), self._timestamps[: len(rows)]))
            self._clock_rows, self._timestamps = [], None
