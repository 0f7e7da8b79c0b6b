"""The tensor-core GEMM kernel: a persistent block on each SM, with a pipeline for B.

A goes straight from global memory to registers, so it may have any layout. B was packed by
`pack_b`, and passes through 4 to 6 stages of shared memory:

    global memory              shared memory                   registers

    packed B ---(producer)---> stage s-1: being refilled
                               stage s:   B, and its scales -> MMA -> products -> totals
                               stage s+1: where A's next K is   ^                    |
                                              |                 |                    v
    A ----------------------------------------+--> raw -> (hi, lo)          epilogue, store

There is no producer warp. On Hopper one thread issues TMA bulk copies, and on Ampere every thread
issues `cp.async`. What guards a stage (mma.py has the code):

                    before it is read                      before it is refilled
    Hopper   its mbarrier, which the copy completes   the ping-pong barriers: see `mma.hopper`
    Ampere   cp.async.wait_group, then syncthreads    the syncthreads in the step after its MMAs

The MMAs of step s overlap the loads of A for step s+1 and the copy of B for a later step. On Hopper
they also overlap the other warpgroups' splitting and summing. The pipeline runs on from one work
tile into the next without draining. With `reuses_rows`, some steps load and convert only half of
A: see `fragments`.

With TF32 operands, A is only rounded. There are no scales, and `products` sums all of K.
"""

from typing import Any

import numpy as np

from vlnn.cuda.jit.kernel import Kernel, Pointer, kernel, specialised
from vlnn.cuda.lang.indexing import int32
from vlnn.cuda.lang.intrinsics import cuda, device_function, ptx
from vlnn.cuda.ops.conv import access
from vlnn.cuda.ops.conv.addressing import divide32, k_steps_of, work_tile32
from vlnn.cuda.ops.conv.gemm import Gemm, Matrix
from vlnn.cuda.ops.conv.layout import PackedTile, Pattern, Scaling, TileSchedule
from vlnn.cuda.ops.conv.tensor_core import fragments, mma, store, underflow
from vlnn.cuda.ops.epilogue import HAS_RESIDUAL

_METHODS = {"wgmma": mma.hopper, "mma": mma.ampere}
_keep = ptx("redux.sync.or.b32 $0, $1, -1;", "r", "r")
"""Gives a uniform value back, in a form that ptxas cannot recompute in each step."""


def _producer(tile: PackedTile, copy_stage: Any) -> tuple[Any, Any]:
    """The producer runs ahead through the packed tiles of B that the block will need.

    Its state is a work tile, the K steps left in it (0 past the last tile), that tile's column
    strip, and the number of the next packed tile.
    """
    tile_bytes, table_bytes = tile.size, tile.table_bytes

    @device_function
    def producer_at(schedule: TileSchedule, work: int) -> Any:
        split, _, group, column_tile = work_tile32(schedule, work)
        first, count = k_steps_of(schedule, split)
        strip = group * schedule.column_tiles.value + column_tile
        left = count if work < schedule.tiles else 0
        return int32(work), int32(left), int32(strip), int32(strip * schedule.steps + first)

    @device_function
    def produce(smem: int, index: int, schedule: TileSchedule, packed: int, state: Any) -> Any:
        work, left, strip, number = state
        strips = schedule.groups.value * schedule.column_tiles.value
        tables = packed + strips * schedule.steps * tile_bytes
        copy_stage(smem, index, left, packed + number * tile_bytes, tables + strip * table_bytes)
        if left == 1:
            return producer_at(schedule, work + cuda.gridDim.x)
        return work, int32(left - (left > 0)), strip, int32(number + 1)

    return producer_at, produce


@specialised
def tensor_core_kernel(
    method: str,
    block_m: int,
    tile: PackedTile,
    loads: Pattern,
    stores: Pattern,
    scaling: Scaling,
    reuses_rows: bool,
) -> Kernel:
    threads, ops = 2 * block_m, _METHODS[method](tile, 2 * block_m)
    stages, init_pipeline, copy_stage, wait_full, start_mmas, finish_mmas, clear_sums = ops
    producer_at, produce = _producer(tile, copy_stage)
    load_a, convert_a = fragments.LOADERS[loads], fragments.converter(method, tile)
    convert_second_row = fragments.reusing_converter(tile)
    accumulate, finish_totals = fragments.accumulator(tile, scaling)
    prefetch_residual, store_tile = store.prefetcher(tile), store.storer(tile, stores)
    update_bounds, find_suspects = underflow.bounds_updater(tile), underflow.suspect_finder(tile)
    repair = underflow.repairer(tile, block_m, masks_taps=scaling == "each step, or skip")
    is_scaled, is_hopper = scaling != "never", method == "wgmma"
    stage_bytes, coordinates_at = tile.stage_bytes, tile.coordinates_at
    my_columns, my_products = tile.columns // 4, tile.columns // 2
    my_bounds = 2 + tile.columns // 32

    @device_function
    def locate_in_a(a: int, matrix: Matrix, schedule: TileSchedule, work: int) -> Any:
        """A work tile's split-K slice, group and first row; and this thread's two rows of A."""
        split, row_tile, group, _ = work_tile32(schedule, work)
        first_row, base = row_tile * block_m, a + 4 * group * matrix.group_offset
        position = int32(split), int32(group), int32(first_row)
        return position, fragments.rows_of(matrix, base, first_row)

    @device_function
    def locate_in_out(out: int, matrix: Matrix, schedule: TileSchedule, position: Any) -> Any:
        """This thread's two rows of the result."""
        split, group, first_row = position
        base = out + 4 * (split * schedule.split_offset + group * matrix.group_offset)
        return fragments.rows_of(matrix, base, first_row)

    def conv_tensor_core(
        a: Pointer,
        b: Pointer,
        packed: Pointer,
        out: Pointer,
        epilogue: Pointer,
        gemm: Gemm,
        schedule: TileSchedule,
    ) -> None:
        raw = cuda.local.array((2, 16), np.float32)
        a_mma = cuda.local.array(32, np.int32)
        row_scales = cuda.local.array(2, np.float32)
        products = cuda.local.array(my_products, np.float32)
        total = cuda.local.array((2, my_columns), np.float32)
        bounds = cuda.local.array(my_bounds, np.int32)
        unaligned = access.shared_address(cuda.shared.array(0, np.uint8).ctypes.data)
        smem = _keep((unaligned + 1023) & -1024)
        a_at, packed_at = access.address_of(a), access.address_of(packed)
        out_at, residual_at = access.address_of(out), access.address_of(epilogue.residual)

        # Prologue: fill all the stages but one, and start loading A for the first step.
        init_pipeline(smem)
        warpgroup = cuda.threadIdx.x >> 7
        if reuses_rows:  # ptxas is short of registers, and would read it again between two wgmmas
            warpgroup = _keep(warpgroup)
        producer = producer_at(schedule, np.int64(cuda.blockIdx.x))
        for ahead in range(stages - 1):
            producer = produce(smem, ahead, schedule, packed_at, producer)
        next_position, rows = locate_in_a(a_at, gemm.a, schedule, np.int64(cuda.blockIdx.x))
        wait_full(smem, 0, 0)
        load_a(raw, gemm.a, rows, smem + coordinates_at)

        next_work, current, upcoming, phase = cuda.blockIdx.x, int32(stages - 1), int32(0), int32(0)
        while next_work < schedule.tiles:  # range() would divide, and a call serialises wgmma
            next_work, position = int32(next_work + cuda.gridDim.x), next_position
            for c in range(my_columns):
                total[0, c] = total[1, c] = 0
            for i in range(my_bounds):
                bounds[i] = 0
            if not is_scaled:
                clear_sums()
            first, count = k_steps_of(schedule, position[0])
            remaining, reuses = int32(count), False
            if reuses_rows:
                taps = int32(schedule.reusing_taps.value)
                tap = int32(divide32(schedule.first_step + first, schedule.reusing_taps)[1])
                extremes, row_scales[1] = (int32(0), int32(0)), 0
                for i in range(16):  # no first step reads these, but ptxas would keep them alive
                    a_mma[2 * i + 1] = 0
            while remaining > 0:
                remaining = int32(remaining - 1)
                previous, current = current, upcoming
                stage = smem + current * stage_bytes

                # Scale this step's A and split it into (hi, lo), or round it. That frees `raw`.
                if reuses_rows and reuses:
                    extremes = convert_second_row(raw, a_mma, row_scales, extremes)
                else:
                    extremes = convert_a(raw, a_mma, row_scales)
                if reuses_rows:
                    tap = int32(0 if int32(tap + 1) == taps else tap + 1)
                    reuses = (tap != 0) & (remaining != 0)

                # In a tile's last step, the next loads of A belong to the next tile.
                if remaining == 0:
                    next_position, rows = locate_in_a(a_at, gemm.a, schedule, np.int64(next_work))
                    if epilogue.flags & HAS_RESIDUAL:
                        residuals = locate_in_out(residual_at, gemm.out, schedule, position)
                        prefetch_residual(gemm.out, residuals, stage)

                # Wait for the next stage, which says where its A lies, and start loading that.
                # After the block's last step there is none, and Ampere's loads are discarded.
                if remaining > 0 or next_work < schedule.tiles:
                    upcoming = int32(0 if upcoming == stages - 1 else upcoming + 1)
                    phase = int32(phase + (upcoming == 0))
                    if not reuses:
                        wait_full(smem, upcoming, phase)
                        if is_hopper:  # in the branch, or ptxas would move them among the wgmmas
                            coordinates = smem + upcoming * stage_bytes + coordinates_at
                            load_a(raw, gemm.a, rows, coordinates)
                if not is_hopper:
                    load_a(raw, gemm.a, rows, smem + upcoming * stage_bytes + coordinates_at)

                # Issue this step's wgmmas. mma.sync is synchronous, and is left to `finish_mmas`.
                start_mmas(a_mma, stage, warpgroup)

                # The one new row of a step that reuses the other is in L1, so its loads can wait.
                if reuses_rows and reuses:
                    wait_full(smem, upcoming, phase)
                    coordinates = smem + upcoming * stage_bytes + coordinates_at
                    fragments.load_second_row(raw, gemm.a, rows, coordinates)

                # Refill the stage of the previous step, which all warps have left.
                producer = produce(smem, previous, schedule, packed_at, producer)
                if is_scaled:
                    update_bounds(bounds, extremes[0], extremes[1], stage)

                # Undo the scales, and add the step's products to the float32 totals.
                finish_mmas(products, a_mma, stage)
                accumulate(total, products, row_scales, stage)

            # The last stage also holds the columns' coordinates and epilogue coefficients.
            stage, work = smem + current * stage_bytes, np.int64(next_work - cuda.gridDim.x)
            if not is_scaled:  # read again, or the last tile's products would keep their registers
                finish_mmas(products, a_mma, stage)
            finish_totals(total, products, row_scales, stage)
            if is_scaled:
                needs_repair, suspects = find_suspects(total, bounds, gemm)
                if needs_repair:
                    operands = a_at, access.address_of(b)
                    repair(total, bounds, suspects, gemm, schedule, work, operands)
                    if not is_hopper:  # so that the repair can use A's registers
                        load_a(raw, gemm.a, rows, smem + upcoming * stage_bytes + coordinates_at)
            results = locate_in_out(out_at, gemm.out, schedule, position)
            store_tile(total, gemm.out, results, epilogue, residual_at - out_at, stage)

    conv_tensor_core.__name__ = f"conv_{method}"
    return kernel(threads, mma.shared_bytes(tile, stages))(conv_tensor_core)
