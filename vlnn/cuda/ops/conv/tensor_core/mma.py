"""The MMA instructions and the pipeline barriers of Hopper and of Ampere, behind one interface."""

from typing import Any, NamedTuple

from vlnn.base.geometry import ceil_div
from vlnn.cuda.lang.intrinsics import cuda, device_function, ptx, registers
from vlnn.cuda.ops.conv.layout import PackedTile
from vlnn.cuda.ops.conv.tensor_core.split_fp16 import product_terms

_FIRST_MMAS = 4  # a warpgroup passes its turn after these, so that the tensor cores never drain
# wgmma's descriptor of B: rows of 128 swizzled bytes, in groups of eight that lie 1024 bytes apart.
_DESCRIPTOR_HIGH, _DESCRIPTOR_LOW = (1 << 30) | 64, 1 << 16


class MainLoopOps(NamedTuple):
    """The device functions that `main_loop` calls. `stage` is an address in shared memory."""

    stages: int
    init_pipeline: Any  # (smem)
    copy_stage: Any  # (smem, index, K steps left, packed tile, table): the last step adds the table
    wait_full: Any  # (smem, index, phase); the phase counts the rounds through all the stages
    start_mmas: Any  # (A, stage, warpgroup)
    finish_mmas: Any  # (products, A, stage)
    clear_sums: Any = None  # (): for TF32, whose products stay in the MMA's registers over all of K


def shared_bytes(tile: PackedTile, stages: int) -> int:
    """The stages, an mbarrier for each, and room to align them."""
    return 1024 + stages * (tile.stage_bytes + 8)


_init_barrier = ptx("mbarrier.init.shared::cta.b64 [$0], 1;", "", "r")
_publish_barriers = ptx("fence.proxy.async.shared::cta;")
_await_barrier = ptx(
    """{.reg .pred done;
    AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
    @!done bra AGAIN;}""",
    "",
    "rr",
)
# Warpgroup g waits on barrier 1 + g. It counts those 128 threads, and the 128 that pass the turn.
_wait_for_turn = ptx("bar.sync $0, 256;", "", "r")
_pass_turn = ptx("bar.arrive $0, 256;", "", "r")


def _tma_copy(tile: PackedTile) -> Any:
    """copy(mbarrier, stage, packed tile, table, K steps left), as TMA bulk copies."""
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    return ptx(
        f"""{{.reg .pred last; .reg .b32 size;
        setp.eq.s32 last, $4, 1;
        selp.b32 size, {tile.size + tile.table_bytes}, {tile.size}, last;
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], size;
        {copy} [$1], [$2], {tile.size}, [$0];
        @last {copy} [$1+{tile.size}], [$3], {tile.table_bytes}, [$0];}}""",
        "",
        "rrllr",
    )


def _wgmma_pieces(tile: PackedTile) -> tuple[Any, Any, Any, Any, Any]:
    """A step's wgmmas, in pieces. They accumulate in named registers, which LLVM cannot move."""
    count, is_tf32 = tile.columns // 2, tile.operands == "tf32"
    sums = "{" + ", ".join(f"sum{i}" for i in range(count)) + "}"
    planes = [(0, 0), (1, 1)] if is_tf32 else product_terms(tile.planes)
    terms = [(a, b, j) for a, b in planes for j in range(4)]
    kind, untransposed = ("k8.f32.tf32.tf32", "") if is_tf32 else ("k16.f32.f16.f16", ", 0")
    products = [
        f"{{.reg .b32 low; .reg .b64 d; add.u32 low, $32, {(b * tile.plane_bytes + 32 * j) >> 4};"
        f" mov.b64 d, {{low, {_DESCRIPTOR_HIGH}}};"
        f" wgmma.mma_async.sync.aligned.m64n{tile.columns}{kind} {sums},"
        f" {registers(16 * a + 4 * j, 4)}, d, {int(is_tf32 or position > 0)}, 1, 1{untransposed};}}"
        for position, (a, b, j) in enumerate(terms)
    ]
    first, rest = "\n".join(products[:_FIRST_MMAS]), "\n".join(products[_FIRST_MMAS:])
    results = "".join(f"mov.f32 ${i}, sum{i};" for i in range(count))
    return (
        ptx(f".reg .f32 sum<{count}>;"),
        ptx("".join(f"mov.f32 sum{i}, 0f00000000;" for i in range(count))),
        ptx("wgmma.fence.sync.aligned;" + first, "", "r[32]r"),
        ptx(rest + "wgmma.commit_group.sync.aligned;", "", "r[32]r"),
        ptx("wgmma.wait_group.sync.aligned 0;" + results, f"f[{count}]"),
    )


def hopper(tile: PackedTile, threads: int) -> MainLoopOps:
    """wgmma and TMA. Warpgroups ping-pong: one issues its MMAs while the others sum and split.

    Each waits for its turn on a named barrier, in order. When the last warpgroup gets its turn,
    all have finished the previous step. So its first thread can refill that step's stage, and the
    stages need no "empty" mbarriers.
    """
    stages = min(max((144 << 10) // tile.stage_bytes, 4), 6)
    stage_bytes, last = tile.stage_bytes, threads - 128
    barriers_at = stages * stage_bytes
    tma_copy = _tma_copy(tile)
    declare_sums, clear_sums, first_products, other_products, await_products = _wgmma_pieces(tile)

    @device_function
    def init_pipeline(smem: int) -> None:
        declare_sums()
        if cuda.threadIdx.x < stages:
            _init_barrier(smem + barriers_at + 8 * cuda.threadIdx.x)
            _publish_barriers()
        cuda.syncthreads()
        if cuda.threadIdx.x >= last:
            _pass_turn(1)

    @device_function
    def copy_stage(smem: int, index: int, steps_left: int, source: int, table: int) -> None:
        if cuda.threadIdx.x == last and steps_left > 0:
            barrier = smem + barriers_at + 8 * index
            tma_copy(barrier, smem + index * stage_bytes, source, table, steps_left)

    @device_function
    def wait_full(smem: int, index: int, phase: int) -> None:
        _await_barrier(smem + barriers_at + 8 * index, phase & 1)

    @device_function
    def start_mmas(a: Any, stage: int, warpgroup: int) -> None:
        descriptor = _DESCRIPTOR_LOW | ((stage >> 4) & 0x3FFF)
        _wait_for_turn(1 + warpgroup)
        first_products(a, descriptor)
        _pass_turn(1 if warpgroup == last >> 7 else 2 + warpgroup)
        other_products(a, descriptor)

    @device_function
    def finish_mmas(products: Any, a: Any, stage: int) -> None:
        await_products(products)

    return MainLoopOps(
        stages, init_pipeline, copy_stage, wait_full, start_mmas, finish_mmas, clear_sums
    )


_copy = ptx("cp.async.cg.shared.global [$0], [$1], 16;", "", "rl")
_commit_copies = ptx("cp.async.commit_group;")


def _mma_step(tile: PackedTile) -> Any:
    """step(products, halves, the address of this lane's row of the stage)."""
    count = tile.columns // 2
    lines = ["{.reg .b32 at<4>, b<32>;"]
    lines += [f"xor.b32 at{j}, ${count + 32}, {32 * j};" for j in range(4)]
    lines += [f"mov.f32 ${i}, 0f00000000;" for i in range(count)]
    for u in range(tile.columns // 16):
        for plane, j in ((plane, j) for plane in range(tile.planes) for j in range(4)):
            words = ", ".join(f"b{16 * plane + 4 * j + i}" for i in range(4))
            at = f"at{j}+{plane * tile.plane_bytes + 16 * 128 * u}"
            lines.append(f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{{words}}}, [{at}];")
        for a, b in product_terms(tile.planes):
            for j, half in ((j, half) for j in range(4) for half in range(2)):
                sums, word = registers(8 * u + 4 * half, 4), 16 * b + 4 * j + 2 * half
                lines.append(
                    f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {sums},"
                    f" {registers(count + 16 * a + 4 * j, 4)}, {{b{word}, b{word + 1}}}, {sums};"
                )
    return ptx("\n".join(lines) + "}", f"f[{count}]", "r[32]r")


def ampere(tile: PackedTile, threads: int) -> MainLoopOps:
    """`mma.sync` and `cp.async`, for every other GPU from compute capability 8.0.

    `mma.sync` is synchronous, so all of a step's MMAs run in `finish_mmas`.
    """
    stages = 4
    stage_bytes, tile_bytes, table_bytes = tile.stage_bytes, tile.size, tile.table_bytes
    rounds = ceil_div(tile_bytes, 16 * threads)
    # Step s waits for stage s + 1 before it commits its own copy: hence 3, not the usual 2.
    await_copies, step = ptx(f"cp.async.wait_group {stages - 3};"), _mma_step(tile)

    @device_function
    def init_pipeline(smem: int) -> None:
        pass

    @device_function
    def copy_stage(smem: int, index: int, steps_left: int, source: int, table: int) -> None:
        stage, mine = smem + index * stage_bytes, 16 * cuda.threadIdx.x
        if steps_left > 0:
            for i in range(rounds):
                at = mine + 16 * threads * i
                if i < rounds - 1 or at < tile_bytes:
                    _copy(stage + at, source + at)
            if steps_left == 1 and mine < table_bytes:
                _copy(stage + tile_bytes + mine, table + mine)
        _commit_copies()

    @device_function
    def wait_full(smem: int, index: int, phase: int) -> None:
        await_copies()
        cuda.syncthreads()

    @device_function
    def nothing(a: Any, stage: int, warpgroup: int) -> None:
        pass

    @device_function
    def finish_mmas(products: Any, a: Any, stage: int) -> None:
        lane = cuda.threadIdx.x & 31
        row, chunk = ((lane >> 4) << 3) | (lane & 7), (lane >> 3) & 1
        step(products, a, stage + 128 * row + 16 * (chunk ^ (lane & 7)))

    return MainLoopOps(stages, init_pipeline, copy_stage, wait_full, nothing, finish_mmas)
