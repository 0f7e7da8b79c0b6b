"""How a GEMM's tiles are scheduled, how its matrices can be accessed, and how B is packed."""

import math
from typing import Literal, NamedTuple

from vlnn.base.geometry import ceil_div
from vlnn.cuda.lang.divisors import Divisor
from vlnn.cuda.ops.conv.gemm import Gemm, Matrix

BLOCK_K = 64  # the K of one step of the tensor-core main loop
COORDINATE_BYTES = 16  # a byte offset, y and x
COLUMN_BYTES = 32  # a coordinate, a bias, a mean, a scale and an offset
SHORT_SIDE = 1 << 13  # a short coordinate holds a 32-bit offset, and a y and an x below this

Pattern = Literal["contiguous", "row vec4", "column vec2", "scalars"]
"""What is contiguous in memory: 64 or 4 elements of a row, 2 of a column, or nothing."""

Scaling = Literal["each step", "each step, or skip", "once", "never"]
"""When the totals are multiplied by B's scales. "once" needs the same scales in every K step."""

Operands = Literal["split fp16", "fp16", "tf32"]
"""What the MMAs multiply. TF32 has the range of float32, so it is never scaled."""


def store_pattern(matrix: Matrix) -> Pattern:
    if matrix.holds_vectors(4):
        return "row vec4"
    return "column vec2" if matrix.transposed().holds_vectors(2) else "scalars"


def load_pattern(matrix: Matrix) -> Pattern:
    pattern = store_pattern(matrix)
    if pattern == "row vec4" and channel_run(matrix) % BLOCK_K == 0:
        return "contiguous"
    if pattern == "column vec2":
        m, k = matrix.rows.reach, matrix.columns.reach
        side = max(matrix.height, matrix.width, m.y, m.x, k.y, k.x)
        return "column vec2" if side < SHORT_SIDE and k.offset < 1 << 31 else "scalars"
    return pattern


def channel_run(matrix: Matrix) -> int:
    """How many consecutive columns are channels of one pixel."""
    return matrix.columns.inner_size.value if matrix.columns.inner == (1, 0, 0) else 1


def is_row_major(matrix: Matrix) -> bool:
    """Whether neighbours in a row are at least as near in memory as neighbours in a column."""
    down, along = (abs(axis.inner.offset) or math.inf for axis in matrix[:2])
    return along <= down


def taps_of(gemm: Gemm) -> int:
    """The number of equal parts of K, such that no K step may straddle two of them."""
    run, k = channel_run(gemm.a), gemm.mnk[2]
    return k // run if gemm.masks_taps or run % BLOCK_K == 0 else 1


def reusing_taps(matrix: Matrix) -> int:
    """The filter's width, if each of its taps moves A's even rows to where the odd ones were."""
    rows, columns = matrix[:2]
    paired = rows.inner == columns.middle and rows.inner_size.value % 2 == 0
    return columns.middle_size.value if paired and load_pattern(matrix) == "contiguous" else 1


def k_steps(gemm: Gemm) -> int:
    taps = taps_of(gemm)
    return taps * ceil_div(gemm.mnk[2], taps * BLOCK_K)


class TileSchedule(NamedTuple):
    """The work tiles of one launch, numbered by (split-K slice, row tile, group, column tile)."""

    tiles: int
    column_tiles: Divisor
    groups: Divisor
    row_tiles: Divisor
    first_column: int
    first_step: int
    steps: int  # K steps, in all the slices together
    steps_each: int
    longer_splits: int  # this many slices take one step more
    split_offset: int  # between the partial results of two slices
    taps: Divisor  # consecutive K steps take the same channels of each tap, which L1 still holds
    tap_length: int
    reusing_taps: Divisor  # in each run of so many steps, all but the first reuse a row of A


class PackedTile(NamedTuple):
    """One K step of one column tile of B, as `pack_b` writes it and a pipeline stage holds it.

    planes        128 swizzled bytes a column: the hi parts and any lo parts, or 32 TF32 values each
    coordinates   where in A each of the step's 64 values of k lies
    scales        the power of two by which each column was divided; 0 if it skips this step
    bounds        each column's error bound, for `underflow`
    table         after a tile's last step only: what the epilogue needs to know of each column
    """

    columns: int
    operands: Operands

    @property
    def planes(self) -> int:
        return 1 if self.operands == "fp16" else 2

    @property
    def plane_bytes(self) -> int:
        return self.columns * BLOCK_K * 2

    @property
    def coordinates_at(self) -> int:
        return self.planes * self.plane_bytes

    @property
    def scales_at(self) -> int:
        return self.coordinates_at + BLOCK_K * COORDINATE_BYTES

    @property
    def bounds_at(self) -> int:
        return self.scales_at + self.columns * 4

    @property
    def size(self) -> int:
        return self.bounds_at + self.columns * 4

    @property
    def table_bytes(self) -> int:
        """All the columns' coordinates in the result, then their biases, means, scales, offsets."""
        return self.columns * COLUMN_BYTES

    @property
    def stage_bytes(self) -> int:
        """In shared memory, where the swizzle repeats every 1024 bytes."""
        return ceil_div(self.size + self.table_bytes, 1024) * 1024
