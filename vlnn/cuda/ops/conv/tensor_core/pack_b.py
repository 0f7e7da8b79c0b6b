"""Packs B for the tensor cores: converted, swizzled, and laid out as `layout.PackedTile`."""

from typing import Any, NamedTuple

import numpy as np

from vlnn.cuda.jit.kernel import Kernel, Pointer, kernel, specialised
from vlnn.cuda.lang.divisors import Divisor, divisor
from vlnn.cuda.lang.intrinsics import cuda, device_function
from vlnn.cuda.ops.conv import access
from vlnn.cuda.ops.conv.addressing import divide32, inside, k_index, locate32
from vlnn.cuda.ops.conv.gemm import Gemm, Matrix
from vlnn.cuda.ops.conv.layout import (
    BLOCK_K,
    COLUMN_BYTES,
    COORDINATE_BYTES,
    Operands,
    PackedTile,
    TileSchedule,
    load_pattern,
)
from vlnn.cuda.ops.conv.tensor_core.fragments import round_to_tf32
from vlnn.cuda.ops.conv.tensor_core.split_fp16 import (
    SCALED_MAGNITUDE,
    larger_across_lanes,
    larger_magnitude,
    pair_splitter,
    scaling_for,
)
from vlnn.cuda.ops.conv.tensor_core.underflow import column_bound
from vlnn.cuda.ops.epilogue import HAS_BIAS, HAS_BNORM, channel_coefficients

SLAB = 32  # columns that one block packs
_THREADS = 256
_POINTS = BLOCK_K + SLAB
_PITCH = BLOCK_K + 1
_VALUES = SLAB * _PITCH


class Packing(NamedTuple):
    slabs: Divisor  # in one tile
    short_coordinates: int
    along_columns: int  # whether neighbouring columns, rather than ks, are neighbours in memory
    plane_bytes: int
    coordinates_at: int
    scales_at: int
    bounds_at: int
    tile_bytes: int
    tables_at: int
    measured_steps: int = 0  # if any, one scale serves all these steps, found by a first launch


def packing_for(gemm: Gemm, tile: PackedTile, schedule: TileSchedule) -> Packing:
    return Packing(
        divisor(tile.columns // SLAB),
        int(load_pattern(gemm.a) == "column vec2"),
        int(gemm.b.rows.inner.offset == 1),
        tile.plane_bytes,
        tile.coordinates_at,
        tile.scales_at,
        tile.bounds_at,
        tile.size,
        gemm.groups * schedule.column_tiles.value * schedule.steps * tile.size,
    )


@device_function
def _fragment_order(index: int) -> int:
    """Where an index goes among its 16, so that each thread gets four neighbours."""
    return (index & -16) | ((index & 2) << 2) | ((index & 12) >> 1) | (index & 1)


@device_function
def _write_column(
    gemm: Gemm, epilogue: Any, group: int, column: int, table: int, slot: int, slots: int
) -> None:
    offset, y, x = locate32(gemm.out.columns, column)
    access.write_global_coordinate(table + slot * COORDINATE_BYTES, 4 * offset, y, x)
    if epilogue.flags & (HAS_BIAS | HAS_BNORM):
        terms = channel_coefficients(epilogue, offset + group * gemm.out.group_offset)
        for i in range(4):
            access.write_float(table + slots * COORDINATE_BYTES + 4 * (i * slots + slot), terms[i])


@device_function
def _write_a_coordinate(coordinate: Any, k: int, coordinates: int, short: int) -> None:
    """The lanes of a quad read adjacent slots."""
    offset, y, x = coordinate
    if short:
        access.write_short_coordinate(
            coordinates + 8 * _fragment_order(k), offset, access.shorten(y, x)
        )
    else:
        slot = (k & -16) | ((k & 3) << 2) | ((k >> 2) & 3)
        access.write_global_coordinate(coordinates + slot * COORDINATE_BYTES, 4 * offset, y, x)


@device_function
def _skips_step(gemm: Gemm, coordinates: int) -> bool:
    """In a multi-pixel GEMM, whether this step's tap is outside this thread's column's filter."""
    _, tap_y, tap_x = access.read_shared_coordinate(coordinates)
    _, y, x = access.read_shared_coordinate(
        coordinates + (BLOCK_K + (cuda.threadIdx.x >> 3)) * COORDINATE_BYTES
    )
    return not inside(gemm.b, tap_y + y, tap_x + x)


@device_function
def _largest_in_strip(packed: Any, first_tile: int, first_column: int, packing: Packing) -> Any:
    """The magnitude of this thread's column, from its scales in every eighth measured step.

    Other blocks may already have replaced a scale, but only with the largest.
    """
    largest, step = np.float32(0), cuda.threadIdx.x & 7
    at = (packing.scales_at >> 2) + first_column + (cuda.threadIdx.x >> 3)
    while step < packing.measured_steps:
        for i in range(4):
            tile = first_tile + min(step + 8 * i, packing.measured_steps - 1)
            largest = larger_magnitude(largest, packed[at + tile * (packing.tile_bytes >> 2)])
        step += 32
    return largest * SCALED_MAGNITUDE


@device_function
def _read_slab(matrix: Matrix, coordinates: int, along_columns: int, values: Any) -> None:
    """Neighbouring threads read neighbouring addresses; each keeps its column, or its k."""
    thread = cuda.threadIdx.x
    if along_columns:
        c, k, c_step, k_step = thread & (SLAB - 1), thread >> 5, 0, _THREADS // SLAB
        kept, varying = BLOCK_K + c, k
    else:
        c, k, c_step, k_step = thread >> 6, thread & (BLOCK_K - 1), _THREADS // BLOCK_K, 0
        kept, varying = k, BLOCK_K + c
    fixed = access.read_shared_coordinate(coordinates + kept * COORDINATE_BYTES)
    mine = cuda.local.array(8, np.float32)
    for i in range(8):
        coordinate = access.read_shared_coordinate(
            coordinates + (varying + i * (c_step + k_step)) * COORDINATE_BYTES
        )
        mine[i] = access.load_one(access.at_sum(matrix, fixed, coordinate))
    for i in range(8):
        values[np.uint32(c * _PITCH + k + i * (c_step * _PITCH + k_step))] = mine[i]


@device_function
def _write_tf32(mine: Any, tile: int, column: int, packing: Packing, skip: bool, _: Any) -> None:
    """An MMA takes the even ones of a thread's values first, and then the odd ones."""
    chunk, row = cuda.threadIdx.x & 7, _fragment_order(column)
    words = cuda.local.array(8, np.int32)
    for i in range(8):
        words[i] = round_to_tf32(mine[i])
    for i in range(2):
        at = (chunk >> 2) * packing.plane_bytes + 128 * row + 16 * ((2 * chunk + i ^ row) & 7)
        access.write_words(tile + at, words[i], words[2 + i], words[4 + i], words[6 + i])


def _fp16_writer(planes: int) -> Any:
    split_pair, bound_of = pair_splitter(planes), column_bound(planes)

    @device_function
    def write(mine: Any, tile: int, column: int, packing: Packing, skip: bool, floor: Any) -> None:
        chunk, row, largest = cuda.threadIdx.x & 7, _fragment_order(column), floor
        for i in range(8):
            largest = larger_magnitude(largest, mine[i])
        for i in range(3):
            largest = larger_across_lanes(largest, 1 << i)
        up, down = scaling_for(largest)
        words = cuda.local.array(8, np.int32)
        for i in range(4):
            words[i], words[4 + i] = split_pair(mine[2 * i] * up, mine[2 * i + 1] * up)
        at = tile + 128 * row + 16 * (chunk ^ (row & 7))
        access.write_words(at, words[0], words[1], words[2], words[3])
        if planes == 2:
            access.write_words(at + packing.plane_bytes, words[4], words[5], words[6], words[7])
        bound = bound_of(mine, down)
        if chunk == 0:
            access.write_word(tile + packing.bounds_at + 4 * column, bound)
            scale = np.float32(0) if skip else down
            access.write_float(tile + packing.scales_at + 4 * column, scale)

    return write


@specialised
def packing_kernel(operands: Operands) -> Kernel:
    planes = PackedTile(SLAB, operands).planes
    write_planes = _write_tf32 if operands == "tf32" else _fp16_writer(planes)

    @kernel(_THREADS, _POINTS * COORDINATE_BYTES, blocks_per_sm=6, packs=True)
    def conv_pack(
        b: Pointer,
        packed: Pointer,
        epilogue: Pointer,
        gemm: Gemm,
        schedule: TileSchedule,
        packing: Packing,
    ) -> None:
        coordinates = access.shared_address(cuda.shared.array(0, np.uint8).ctypes.data)
        values = cuda.shared.array(_VALUES, np.float32)
        thread, matrix = cuda.threadIdx.x, gemm.b
        rest, slab = divide32(cuda.blockIdx.x, packing.slabs)
        rest, column_tile = divide32(rest, schedule.column_tiles)
        step, group = divide32(rest, schedule.groups)
        strip = group * schedule.column_tiles.value + column_tile
        tile = access.address_of(packed) + (strip * schedule.steps + step) * packing.tile_bytes
        k = thread - _POINTS if thread >= _POINTS else thread
        k_at = k_index(schedule, step, k)
        column = schedule.first_column + (column_tile * packing.slabs.value + slab) * SLAB

        # Different warps compute the coordinates of B, those of A, and the epilogue's table.
        if thread < BLOCK_K:
            offset, y, x = locate32(matrix.columns, k_at)
            access.write_shared_coordinate(
                coordinates + thread * COORDINATE_BYTES, 4 * offset, y, x
            )
        elif thread < _POINTS:
            offset, y, x = locate32(matrix.rows, column + thread - BLOCK_K)
            address = access.address_of(b) + 4 * (group * matrix.group_offset + offset)
            access.write_shared_coordinate(coordinates + thread * COORDINATE_BYTES, address, y, x)
        elif thread < _POINTS + BLOCK_K and slab == 0:
            coordinate = locate32(gemm.a.columns, k_at)
            _write_a_coordinate(
                coordinate, k, tile + packing.coordinates_at, packing.short_coordinates
            )
        elif thread >= _THREADS - SLAB and step == 0:
            lane, slots = thread & (SLAB - 1), packing.slabs.value * SLAB
            table = access.address_of(packed) + packing.tables_at + strip * slots * COLUMN_BYTES
            _write_column(gemm, epilogue, group, column + lane, table, slab * SLAB + lane, slots)
        cuda.syncthreads()

        _read_slab(matrix, coordinates, packing.along_columns, values)
        floor = _largest_in_strip(packed, strip * schedule.steps, slab * SLAB, packing)
        cuda.syncthreads()

        # Eight threads take a column, and each has the eight values that make 16 bytes of fp16.
        mine = cuda.local.array(8, np.float32)
        start = (thread >> 3) * _PITCH + 8 * (thread & 6) + 2 * (thread & 1)
        for i in range(8):
            mine[i] = values[np.uint32(start + 4 * (i >> 1) + (i & 1))]
        skip = gemm.masks_taps != 0 and _skips_step(gemm, coordinates)
        write_planes(mine, tile, slab * SLAB + (thread >> 3), packing, skip, floor)

    return conv_pack
