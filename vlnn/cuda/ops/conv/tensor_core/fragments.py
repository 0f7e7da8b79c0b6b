"""A thread's fragments of A and of the result: loading, splitting and accumulating them.

A thread has two neighbouring rows. Of each 16 indices along K or N it has four neighbours, and the
three other threads of its quad have the rest.

Where the rows are neighbouring pixels, a filter's next tap reads in the first row what this tap
read in the second. Such a step *reuses* that row, and loads and converts only a new second one.
"""

from typing import Any

import numpy as np

from vlnn.cuda.lang.intrinsics import cuda, device_function, ptx
from vlnn.cuda.ops.conv import access
from vlnn.cuda.ops.conv.addressing import locate32
from vlnn.cuda.ops.conv.gemm import Matrix
from vlnn.cuda.ops.conv.layout import COORDINATE_BYTES, PackedTile, Scaling
from vlnn.cuda.ops.conv.tensor_core.split_fp16 import (
    larger_pair_across_lanes,
    next_row_extremes,
    pair_splitter,
    row_extremes,
    scaling_for,
    unpack_bf16,
)


@device_function
def rows_of(matrix: Matrix, base: int, first_row: int) -> Any:
    """The address, y and x of this thread's two rows."""
    row = first_row + 2 * (cuda.threadIdx.x >> 2)
    upper, lower = locate32(matrix.rows, row), locate32(matrix.rows, row + 1)
    return (
        (base + 4 * upper[0], np.int32(upper[1]), np.int32(upper[2])),
        (base + 4 * lower[0], np.int32(lower[1]), np.int32(lower[2])),
    )


@device_function
def _my_coordinate(coordinates: int) -> int:
    return coordinates + COORDINATE_BYTES * (cuda.threadIdx.x & 3)


@device_function
def _my_run(coordinates: int) -> Any:
    offset, y, x = access.read_shared_coordinate(coordinates)
    return offset + 16 * (cuda.threadIdx.x & 3), y, x


@device_function
def _load_runs(raw: Any, matrix: Matrix, rows: Any, coordinates: int) -> None:
    coordinate = _my_run(coordinates)
    access.load_run(raw[0], access.at_sum(matrix, rows[0], coordinate))
    access.load_run(raw[1], access.at_sum(matrix, rows[1], coordinate))


@device_function
def load_second_row(raw: Any, matrix: Matrix, rows: Any, coordinates: int) -> None:
    access.load_run(raw[1], access.at_sum(matrix, rows[1], _my_run(coordinates)))


@device_function
def _load_quads(raw: Any, matrix: Matrix, rows: Any, coordinates: int) -> None:
    for j in range(4):
        coordinate = access.read_shared_coordinate(
            _my_coordinate(coordinates) + 16 * j * COORDINATE_BYTES
        )
        for r in range(2):
            values = access.load_four(access.at_sum(matrix, rows[r], coordinate))
            for e in range(4):
                raw[r, 4 * j + e] = values[e]


@device_function
def _load_pairs(raw: Any, matrix: Matrix, rows: Any, coordinates: int) -> None:
    """It uses short coordinates, since reading them costs as much as reading the data."""
    address, y, x = rows[0]
    here = access.shorten(y, x)
    row = address, here, access.shorten(matrix.height - 1, matrix.width - 1) - here
    for j in range(8):
        words = access.read_words(_my_coordinate(coordinates) + 4 * j * COORDINATE_BYTES)
        raw[0, 2 * j], raw[1, 2 * j] = access.load_two_short(row, words[0], words[1])
        raw[0, 2 * j + 1], raw[1, 2 * j + 1] = access.load_two_short(row, words[2], words[3])


@device_function
def _load_scalars(raw: Any, matrix: Matrix, rows: Any, coordinates: int) -> None:
    for k in range(16):
        coordinate = access.read_shared_coordinate(
            _my_coordinate(coordinates) + 4 * k * COORDINATE_BYTES
        )
        raw[0, k] = access.load_one(access.at_sum(matrix, rows[0], coordinate))
        raw[1, k] = access.load_one(access.at_sum(matrix, rows[1], coordinate))


LOADERS = {
    "contiguous": _load_runs,
    "row vec4": _load_quads,
    "column vec2": _load_pairs,
    "scalars": _load_scalars,
}


round_to_tf32 = ptx("cvt.rn.tf32.f32 $0, $1;", "r", "f", pure=True)


@device_function
def _round_all(raw: Any, a: Any, row_scales: Any) -> Any:
    for k in range(16):
        a[2 * k], a[2 * k + 1] = round_to_tf32(raw[0, k]), round_to_tf32(raw[1, k])
    return np.int32(0), np.int32(0)


def converter(method: str, tile: PackedTile) -> Any:
    """convert(raw, A for the MMAs, row scales), which gives the extremes that `underflow` needs."""
    if tile.operands == "tf32":
        return _round_all
    split_pair, extremes = pair_splitter(tile.planes), row_extremes(method)

    @device_function
    def split(raw: Any, a: Any, row_scales: Any) -> tuple[int, int]:
        """Gives the rows' largest magnitudes, and the smallest that this thread has."""
        largest, smallest = extremes(raw)
        largest = larger_pair_across_lanes(larger_pair_across_lanes(largest, 1), 2)
        magnitudes = unpack_bf16(largest)
        for r in range(2):
            up, row_scales[r] = scaling_for(magnitudes[r])
            for k in range(8):
                pair = split_pair(raw[r, 2 * k] * up, raw[r, 2 * k + 1] * up)
                a[2 * k + r], a[16 + 2 * k + r] = pair
        return largest, smallest

    return split


@device_function
def _round_second_row(raw: Any, a: Any, row_scales: Any, extremes: Any) -> Any:
    for k in range(16):
        a[2 * k], a[2 * k + 1] = a[2 * k + 1], round_to_tf32(raw[1, k])
    return extremes


def reusing_converter(tile: PackedTile) -> Any:
    """Like `converter`, for a step that reuses a row. It also takes the last step's extremes."""
    if tile.operands == "tf32":
        return _round_second_row
    split_pair = pair_splitter(tile.planes)

    @device_function
    def split(raw: Any, a: Any, row_scales: Any, extremes: Any) -> tuple[int, int]:
        largest, smallest = next_row_extremes(raw[1], extremes)
        largest = larger_pair_across_lanes(larger_pair_across_lanes(largest, 1), 2)
        row_scales[0] = row_scales[1]
        up, row_scales[1] = scaling_for(unpack_bf16(largest)[1])
        for k in range(8):
            a[2 * k], a[16 + 2 * k] = a[2 * k + 1], a[17 + 2 * k]
            a[2 * k + 1], a[17 + 2 * k] = split_pair(raw[1, 2 * k] * up, raw[1, 2 * k + 1] * up)
        return largest, smallest

    return split


_add_unless_skipped = ptx(
    """{.reg .pred p; .reg .f32 scale;
    setp.neu.f32 p, $4, 0f00000000;
    mul.f32 scale, $3, $4;
    mov.f32 $0, $1;
    @p fma.rn.f32 $0, $2, scale, $0;}""",
    "f",
    "ffff",
    pure=True,
)
_add = ptx(
    "{.reg .f32 scale; mul.f32 scale, $3, $4; fma.rn.f32 $0, $2, scale, $1;}",
    "f",
    "ffff",
    pure=True,
)
"""total + product * (its row's scale * its column's)."""

_times = ptx("mul.rn.f32 $0, $1, $2;", "f", "ff", pure=True)  # never fused with an added bias
# Under "once", totals are kept this much smaller, near the size of A, so that they cannot overflow.
_EXPONENT_BIAS = np.float32(2**13)


@device_function
def _product_of(column: int) -> int:
    """The MMA's register for a column of the first row. The second row's is two further on."""
    return 4 * (column >> 1) + (column & 1)


def accumulator(tile: PackedTile, scaling: Scaling) -> tuple[Any, Any]:
    """Tensor cores truncate as they sum, so each step joins the total in ordinary float32.

    That is not needed for the accuracy of TF32, which skips it. Gives two functions of (total,
    products, row scales, stage): one for each step, and one for after the last.
    """
    quads, scales_at = tile.columns // 16, tile.scales_at
    add = _add_unless_skipped if scaling == "each step, or skip" else _add

    @device_function
    def read_scales(stage: int, u: int) -> Any:
        return access.read_floats(stage + scales_at + 64 * u + 16 * (cuda.threadIdx.x & 3))

    @device_function
    def add_scaled(total: Any, products: Any, row_scales: Any, stage: int) -> None:
        for u in range(quads):
            scales = read_scales(stage, u)
            for e in range(4):
                c, at = 4 * u + e, _product_of(4 * u + e)
                total[0, c] = add(total[0, c], products[at], row_scales[0], scales[e])
                total[1, c] = add(total[1, c], products[at + 2], row_scales[1], scales[e])

    @device_function
    def nothing(total: Any, products: Any, row_scales: Any, stage: int) -> None:
        pass

    @device_function
    def add_unscaled(total: Any, products: Any, row_scales: Any, stage: int) -> None:
        for c in range(4 * quads):
            at, scale = _product_of(c), np.float32(1) / _EXPONENT_BIAS
            total[0, c] = add(total[0, c], products[at], row_scales[0], scale)
            total[1, c] = add(total[1, c], products[at + 2], row_scales[1], scale)

    @device_function
    def scale_total(total: Any, products: Any, row_scales: Any, stage: int) -> None:
        for u in range(quads):
            scales = read_scales(stage, u)
            for e in range(4):
                c, scale = 4 * u + e, scales[e] * _EXPONENT_BIAS
                total[0, c], total[1, c] = _times(total[0, c], scale), _times(total[1, c], scale)

    @device_function
    def copy(total: Any, products: Any, row_scales: Any, stage: int) -> None:
        for c in range(4 * quads):
            total[0, c], total[1, c] = products[_product_of(c)], products[_product_of(c) + 2]

    pairs = {"once": (add_unscaled, scale_total), "never": (nothing, copy)}
    return pairs.get(scaling, (add_scaled, nothing))
