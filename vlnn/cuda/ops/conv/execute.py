"""The backend's three convolution methods."""

import functools
import logging
from typing import NamedTuple

import numpy as np

from vlnn.base.backend import Array
from vlnn.base.geometry import NO_EPILOGUE, ConvGeometry, Epilogue, Shape4
from vlnn.base.settings import settings
from vlnn.base.site import current
from vlnn.cuda.array import empty, zeros
from vlnn.cuda.forcing import forced_method
from vlnn.cuda.ops.conv import depthwise
from vlnn.cuda.ops.conv.gemm import Direction, leaves_gaps
from vlnn.cuda.ops.conv.launches import GemmLaunches, build
from vlnn.cuda.ops.conv.plan import Plan, Target, choose, depthwise_bytes
from vlnn.cuda.ops.elementwise import apply_epilogue
from vlnn.cuda.ops.epilogue import HAS_RESIDUAL, epilogue_arguments, flags_of
from vlnn.cuda.runtime.device import gpu
from vlnn.cuda.runtime.launch import launch

_log = logging.getLogger("vlnn.plans")


class _Convolution(NamedTuple):
    shape: Shape4
    gaps: bool
    gemm_launches: list[GemmLaunches] | None  # None for the depthwise kernel


@functools.lru_cache(maxsize=4096)
def _planned(g: ConvGeometry, direction: Direction, *target_fields: object) -> _Convolution:
    target = Target._make(target_fields)
    shape = {"fprop": g.output_shape, "dgrad": g.input_shape, "wgrad": g.filter_shape}[direction]
    if depthwise_bytes(g, direction, target):
        return _Convolution(shape, False, None)
    chosen = choose(g, direction, target)
    for gemm, plan in chosen:
        _log.debug("%s of %s: M, N, K = %s, %s", direction, g, gemm.mnk, plan)
    gemm_launches = [build(gemm, plan, target) for gemm, plan in chosen]
    return _Convolution(shape, leaves_gaps(g, direction), gemm_launches)


def _scratch(plan: Plan, dtype: np.dtype) -> tuple[Array, ...]:
    """Room for the packed operand and for partial sums, in one allocation where that will do.

    Each needs redzones of its own, and a network's forward pass may keep the packed one.
    """
    packed, partial = plan.packed_bytes // dtype.itemsize, plan.partial_bytes // dtype.itemsize
    is_forward = current.site is not None and current.site.direction == "forward"
    if packed and partial and not is_forward and settings().checks != "paranoid":
        both = empty((packed + partial,), dtype)
        return both[:packed], both[packed:]
    return tuple(empty((size,), dtype) if size else None for size in (packed, partial))


def run(planned: GemmLaunches, a: Array, b: Array, out: Array, epilogue: Epilogue) -> None:
    plan = planned.plan
    if plan.swap_ab:
        a, b = b, a
    operands = {"a": a, "b": b, "out": out, "epilogue": epilogue_arguments(epilogue, out)}
    operands["packed"], partial = _scratch(plan, out.dtype)
    if plan.packed_bytes:
        # Without the residual, packing reads only weights, so a replay can keep its result.
        coefficients = NO_EPILOGUE if plan.partial_bytes else epilogue._replace(residual=None)
        operands["coefficients"] = epilogue_arguments(coefficients, out)
    if plan.partial_bytes:
        operands["partial"] = partial
        operands["overwrite"] = epilogue_arguments(NO_EPILOGUE, partial)
        if plan.k_passes > 1:
            operands["accumulate"] = epilogue_arguments(Epilogue(residual=partial), partial)
    for kernel, blocks, names, constants in planned.launches:
        launch(kernel, blocks, *[operands[name] for name in names], *constants)


def _apply_in_place(out: Array, epilogue: Epilogue) -> Array:
    return apply_epilogue(out, epilogue, out) if flags_of(epilogue) else out


def _without_products(shape: Shape4, dtype: np.dtype, epilogue: Epilogue) -> Array:
    """The result at the pixels that no GEMM writes."""
    if flags_of(epilogue) == HAS_RESIDUAL:  # in half the memory traffic
        return epilogue.residual + dtype.type(0)
    return _apply_in_place(zeros(shape, dtype), epilogue)


def _convolve(
    g: ConvGeometry, direction: Direction, a: Array, b: Array, epilogue: Epilogue
) -> Array:
    now, dtype = settings(), a.dtype
    shape, gaps, gemm_launches = _planned(
        g, direction, gpu().limits, dtype.itemsize, now.precision, now.workspace, forced_method()
    )
    out = _without_products(shape, dtype, epilogue) if gaps else empty(shape, dtype)
    if gemm_launches is None:
        depthwise.run(g, direction, a, b, out)
        _apply_in_place(out, epilogue)
    for planned in gemm_launches or ():
        run(planned, a, b, out, epilogue)
    return out


def conv_forward(geometry: ConvGeometry, x: Array, filters: Array, epilogue: Epilogue) -> Array:
    return _convolve(geometry, "fprop", x, filters, epilogue)


def conv_backward_data(
    geometry: ConvGeometry, dy: Array, filters: Array, epilogue: Epilogue
) -> Array:
    return _convolve(geometry, "dgrad", dy, filters, epilogue)


def conv_backward_filters(geometry: ConvGeometry, x: Array, dy: Array) -> Array:
    return _convolve(geometry, "wgrad", x, dy, NO_EPILOGUE)
