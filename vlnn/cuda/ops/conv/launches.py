"""From a plan to its launches, which are prepared once for each shape."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vlnn.base.geometry import ceil_div
from vlnn.cuda.jit.arguments import Prepared
from vlnn.cuda.jit.kernel import Kernel
from vlnn.cuda.lang.divisors import divisor
from vlnn.cuda.limits import BLOCK, MAX_BLOCKS_PER_SM
from vlnn.cuda.ops.conv.direct import direct_kernel
from vlnn.cuda.ops.conv.gemm import Gemm, dense_matrix
from vlnn.cuda.ops.conv.layout import (
    TileSchedule,
    is_row_major,
    k_steps,
    load_pattern,
    reusing_taps,
    store_pattern,
    taps_of,
)
from vlnn.cuda.ops.conv.plan import Plan, Target, packed_tile
from vlnn.cuda.ops.conv.split_k import conv_reduce, conv_reduce_and_scatter
from vlnn.cuda.ops.conv.tiled import tiled_kernel


class PlannedLaunch(NamedTuple):
    kernel: Kernel
    blocks: int
    operands: tuple[str, ...]  # the names of the arguments that `execute.run` supplies
    constants: tuple[Any, ...]


class GemmLaunches(NamedTuple):
    plan: Plan
    launches: list[PlannedLaunch]


def _tile_schedule(
    gemm: Gemm, tile: tuple[int, ...], columns: range, steps: range, split_k: int, split_size: int
) -> TileSchedule:
    row_tiles, column_tiles = ceil_div(gemm.mnk[0], tile[0]), ceil_div(len(columns), tile[1])
    taps = taps_of(gemm)
    return TileSchedule(
        split_k * row_tiles * gemm.groups * column_tiles,
        divisor(column_tiles),
        divisor(gemm.groups),
        divisor(row_tiles),
        columns.start,
        steps.start,
        len(steps),
        *divmod(len(steps), split_k),
        split_size,
        divisor(taps),
        gemm.mnk[2] // taps,
        divisor(reusing_taps(gemm.a)),
    )


def _tensor_core_launches(
    gemm: Gemm, plan: Plan, schedule: TileSchedule, target: Target, out: str, epilogue: str
) -> Iterator[PlannedLaunch]:
    from vlnn.cuda.ops.conv.tensor_core.main_loop import tensor_core_kernel
    from vlnn.cuda.ops.conv.tensor_core.pack_b import packing_for, packing_kernel

    tile = packed_tile(plan.tile[1], plan.scaling, target)
    constants = Prepared(gemm), Prepared(schedule)
    packing = packing_for(gemm, tile, schedule)
    blocks = schedule.steps * gemm.groups * schedule.column_tiles.value * packing.slabs.value
    packings = [packing]
    if plan.scaling == "once":
        packings.append(packing._replace(measured_steps=schedule.steps))
    for one in packings:
        operands, arguments = ("b", "packed", "coefficients"), (*constants, Prepared(one))
        yield PlannedLaunch(packing_kernel(tile.operands), blocks, operands, arguments)
    patterns = load_pattern(gemm.a), store_pattern(gemm.out)
    blocks = min(schedule.tiles, target.limits.multiprocessors)
    # Reuse changes no bit, but needs another compiled kernel, which a single wave does not repay.
    reuses = plan.method == "wgmma" and schedule.reusing_taps.value > 1 and schedule.tiles > blocks
    kernel = tensor_core_kernel(plan.method, plan.tile[0], tile, *patterns, plan.scaling, reuses)
    yield PlannedLaunch(kernel, blocks, ("a", "b", "packed", out, epilogue), constants)


def _blocks(tiles: int, each: int, target: Target) -> int:
    return min(ceil_div(tiles, each), MAX_BLOCKS_PER_SM * target.limits.multiprocessors)


def _simt_launches(
    gemm: Gemm, plan: Plan, schedule: TileSchedule, target: Target, out: str, epilogue: str
) -> Iterator[PlannedLaunch]:
    real = np.dtype(f"f{target.itemsize}").type
    if plan.method == "direct":
        kernel, each = direct_kernel(real), BLOCK
    else:
        kernel, each = tiled_kernel(real, plan.tile[0], *map(is_row_major, gemm[:2])), 1
    operands, constants = ("a", "b", out, epilogue), (Prepared(gemm), Prepared(schedule))
    yield PlannedLaunch(kernel, _blocks(schedule.tiles, each, target), operands, constants)


def _gemm_launches(
    gemm: Gemm, plan: Plan, columns: range, split_size: int, target: Target
) -> Iterator[PlannedLaunch]:
    if plan.packed_bytes:
        launches, steps = _tensor_core_launches, k_steps(gemm)
    else:
        launches, steps = _simt_launches, ceil_div(gemm.mnk[2], plan.tile[2])
    out, epilogues = "out", ["epilogue"]
    if plan.partial_bytes:
        out, epilogues = "partial", ["overwrite"] + ["accumulate"] * (plan.k_passes - 1)
    for number, epilogue in enumerate(epilogues):
        part = range(steps * number // plan.k_passes, steps * (number + 1) // plan.k_passes)
        schedule = _tile_schedule(gemm, plan.tile, columns, part, plan.split_k, split_size)
        yield from launches(gemm, plan, schedule, target, out, epilogue)


def _panel_launches(
    gemm: Gemm, plan: Plan, columns: range, target: Target
) -> Iterator[PlannedLaunch]:
    """The GEMM for some of the columns, then the reduction of its partial results, if any."""
    operands = "partial", "out", "epilogue"
    if not plan.partial_bytes:
        yield from _gemm_launches(gemm, plan, columns, 0, target)
    elif plan.partials_like_out:
        size, partials = gemm.out_size, plan.split_k * gemm.partials
        yield from _gemm_launches(gemm, plan, columns, gemm.partials * size, target)
        spare_threads = 4 * BLOCK * target.limits.multiprocessors // size  # for each result
        shift = max(min(spare_threads, partials // 4, BLOCK // 8), 1).bit_length() - 1
        blocks = ceil_div(size, BLOCK >> shift)
        yield PlannedLaunch(conv_reduce, blocks, operands, (size, partials, shift))
    else:
        pitch = ceil_div(len(columns), 4) * 4 if plan.packed_bytes else len(columns)
        dense = dense_matrix(gemm.mnk[0], range(columns.start, columns.start + pitch))
        partial, split_size = gemm._replace(out=dense), gemm.groups * dense.group_offset
        yield from _gemm_launches(partial, plan, columns, split_size, target)
        schedule = _tile_schedule(partial, (1, 1), columns, range(plan.split_k), 1, split_size)
        constants = Prepared(gemm.out), Prepared(schedule), pitch
        yield PlannedLaunch(
            conv_reduce_and_scatter, _blocks(schedule.tiles, BLOCK, target), operands, constants
        )


def build(gemm: Gemm, plan: Plan, target: Target) -> GemmLaunches:
    oriented = gemm.swap_ab() if plan.swap_ab else gemm
    columns = range(oriented.mnk[1])
    width = plan.tiles_per_panel * plan.tile[1] or len(columns)
    panels = (columns[first : first + width] for first in columns[::width])
    launches = [one for panel in panels for one in _panel_launches(oriented, plan, panel, target)]
    return GemmLaunches(plan, launches)
