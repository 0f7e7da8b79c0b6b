"""With no GPU, each convolution kernel is still compiled for each architecture that runs it."""

import itertools
import re
import typing

import numpy as np
import pytest

from tests.cuda.ops.conv.cases import CASES, geometry
from vlnn.cuda.ops.conv import plan
from vlnn.cuda.ops.conv.gemm import gemms
from vlnn.cuda.ops.conv.layout import Scaling

pytestmark = pytest.mark.slow

# The first compiles the PTX that the others assemble.
ARCHITECTURES = {
    "wgmma": [(9, 0)],
    "mma": [(8, 0), (8, 6), (8, 9), (10, 0), (12, 0)],
    "portable": [(7, 5), (8, 0), (8, 9), (9, 0), (12, 0)],
}
# Between them: each way to gather, each way to store, and both precisions.
SHAPES = {
    "contiguous": (geometry((20, 20, 64, 2), (3, 3, 64, 64)), "fprop", "float32"),
    "row vec4": (geometry((20, 20, 48, 2), (3, 3, 48, 63)), "fprop", "float32"),
    "column vec2": (geometry((20, 20, 64, 2), (3, 3, 64, 64)), "wgrad", "float32"),
    "scalars": (geometry((20, 20, 3, 2), (3, 3, 3, 64)), "fprop", "tf32"),
}


def launches_of(dry, g, direction, target, accept, scaling="each step"):
    from vlnn.base.geometry import NO_EPILOGUE
    from vlnn.cuda import backend
    from vlnn.cuda.ops.conv import execute, launches

    (gemm,) = gemms(g, direction)
    chosen = next(filter(accept, plan.candidates(gemm, direction, target)))
    chosen = chosen._replace(scaling=scaling)
    with dry.dry_gpu() as driver:
        array = backend.empty((4,), f"f{target.itemsize}")
        execute.run(launches.build(gemm, chosen, target), array, array, array, NO_EPILOGUE)
    return driver.launches


def reports_for(dry, launch, architectures):
    from vlnn.cuda.jit.linker import assemble

    ptx, cubin, report = dry.compile_checked(launch.kernel, launch.signature, architectures[0])
    built = [(cubin, report), *(assemble(ptx, other) for other in architectures[1:])]
    assert all(binary.startswith(b"\x7fELF") for binary, _ in built)
    return [report for _, report in built]


TILES = [(method, tile) for method, tiles in plan.TENSOR_TILES.items() for tile in tiles]
SCALED = [scaling for scaling in typing.get_args(Scaling) if scaling != "never"]
VARIANTS = [
    (*one, gather, scaling)
    for one, gather, scaling in zip(TILES, itertools.cycle(SHAPES), itertools.cycle(SCALED))
] + [("wgmma", (256, 64), "contiguous", "never"), ("wgmma", (192, 128), "column vec2", "never")]


@pytest.mark.parametrize(("method", "tile", "gather", "scaling"), VARIANTS)
def test_a_tensor_core_kernel_keeps_its_tile_in_registers(dry, method, tile, gather, scaling):
    g, direction, precision = SHAPES[gather]
    target = plan.Target(dry.H100, 4, "tf32" if scaling == "never" else precision, 1 << 28, method)
    launches = launches_of(dry, g, direction, target, lambda one: one.tile[:2] == tile, scaling)
    (product,) = (launch for launch in launches if launch.kernel.name == f"conv_{method}")
    assert product.kernel.variant[3] == gather
    report = reports_for(dry, product, ARCHITECTURES[method])[0]
    (stack_bytes,) = re.findall(r"(\d+) bytes stack frame", report)
    assert int(stack_bytes) < tile[1]  # the smallest of its arrays, the totals, takes twice that
    assert "serialized" not in report


@pytest.mark.parametrize(("tile", "scaling"), [((192, 64), "once"), ((192, 128), "never")])
def test_a_kernel_that_reuses_rows_spills_nothing(dry, tile, scaling):
    target = plan.Target(dry.H100, 4, "tf32" if scaling == "never" else "float32", 1 << 28, "wgmma")
    g = geometry((56, 56, 128, 64), (3, 3, 128, 128), pad=1)
    launches = launches_of(dry, g, "dgrad", target, lambda one: one.tile[:2] == tile, scaling)
    assert launches[-1].kernel.variant[-1] is True
    (report,) = reports_for(dry, launches[-1], ARCHITECTURES["wgmma"])
    assert " 0 bytes spill stores" in report
    assert "serialized" not in report


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_the_kernels_before_and_after_a_tensor_core_one(dry, precision):
    target = plan.Target(dry.H100, 4, precision, 1 << 28, "mma")
    packing, _, summing = launches_of(
        dry, *SHAPES["contiguous"][:2], target, lambda one: one.split_k > 1
    )
    assert (packing.kernel.name, summing.kernel.name) == ("conv_pack", "conv_reduce")
    for launch in packing, summing:
        assert reports_for(dry, launch, [*ARCHITECTURES["mma"], (9, 0)])


def test_the_kernel_that_packs_tf32(dry):
    target = plan.Target(dry.H100, 4, "tf32", 1 << 28, "wgmma")
    packing, *_ = launches_of(dry, *SHAPES["contiguous"][:2], target, bool, "never")
    assert packing.kernel.variant == ("tf32",)
    assert reports_for(dry, packing, ARCHITECTURES["wgmma"])


@pytest.mark.parametrize("itemsize", [4, 8])
@pytest.mark.parametrize("method", ["tiled", "direct"])
def test_a_portable_kernel_and_the_sum_of_its_splits(dry, method, itemsize):
    target = plan.Target(dry.T4, itemsize, "float32", 1 << 28, method)
    launches = launches_of(dry, *SHAPES["column vec2"][:2], target, lambda one: one.split_k > 1)
    assert [launch.kernel.name for launch in launches] == [
        f"conv_{method}",
        "conv_reduce_and_scatter",
    ]
    for launch in launches:
        reports_for(dry, launch, ARCHITECTURES["portable"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_depthwise_kernel(dry, dtype):
    from vlnn.cuda import backend
    from vlnn.cuda.ops.conv import depthwise

    g = CASES["depthwise"]
    with dry.dry_gpu() as driver:
        x, f = backend.empty(g.input_shape, dtype), backend.empty(g.filter_shape, dtype)
        depthwise.run(g, "fprop", x, f, x)
    assert reports_for(dry, driver.launches[-1], ARCHITECTURES["portable"])
