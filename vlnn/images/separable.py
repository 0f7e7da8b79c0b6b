"""The kernel that filters an image down its columns and along its rows.

Taps are summed in their order, without fused multiply-adds, so every processor gives the same bits.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from vlnn.base.interpreter import data_address
from vlnn.cpu.arguments import Address
from vlnn.cpu.compile import Function, bind
from vlnn.cpu.simd import LANES, Vector, emit_call, emit_mask, emit_store

_PIXEL = 4  # the lanes that hold a pixel's channels
_ROWS = 4  # filtered together, so that they share the loads of weights and offsets
_INTEGER = np.dtype(np.int64)
_ARRAYS, _OTHERS = struct.Struct("4q"), struct.Struct("14q")  # the words of `_filter`'s arguments


@intrinsic(prefer_literal=True)
def _weighted(typing: Any, weight: Any, pointer: Any, count: Any, lanes: Any) -> Any:
    """`weight` times the first `count` samples, in the weight's type. Other lanes are zero."""
    result = Vector(weight, lanes.literal_value)

    def emit(context: Any, builder: Any, sig: Any, values: Any) -> ir.Value:
        stored = Vector(pointer.dtype, result.lanes)
        kind, mask = context.get_value_type(stored), emit_mask(builder, values[2], result.lanes)
        args = builder.bitcast(values[1], kind.as_pointer()), ir.IntType(32)(1), mask, kind(None)
        samples = emit_call(builder, "masked.load", kind, kind, *args)
        if pointer.dtype == types.uint8:
            samples, stored = builder.uitofp(samples, context.get_value_type(result)), result
        factors = result.cast_all(context, builder, (weight, stored), (values[0], samples))
        return builder.fmul(*factors)

    return result(weight, pointer, types.intp, lanes), emit


@intrinsic
def _store(typing: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Write at most `count` lanes, in the pointer's type."""

    def emit(context: Any, builder: Any, sig: Any, values: Any) -> None:
        target, given, room = values
        rounded = Vector(pointer.dtype, vector.lanes).cast(context, builder, vector, given)
        fits = builder.icmp_signed(">=", room, room.type(vector.lanes))
        with builder.if_else(fits, likely=True) as (whole, part):
            with whole:
                emit_store(builder, target, rounded)
            with part:
                emit_store(builder, target, rounded, emit_mask(builder, room, vector.lanes))

    return types.void(pointer, vector, types.intp), emit


def _down(image: Any, offsets: Any, weights: Any, taps: int, count: int) -> Any:
    total = _weighted(weights[0] - weights[0], image, 0, LANES)
    for tap in range(taps):
        if weights[tap] != 0:  # so that NaN spreads no further than it must
            total += _weighted(weights[tap], image + offsets[tap], count, LANES)
    return total


def _across(
    lines: Any, pitch: int, offsets: Any, weights: Any, taps: int, out: Any, starts: Any, room: int
) -> None:
    """One pixel of each of four rows. Its spare lanes are overwritten by the next pixel."""
    sum0 = sum1 = sum2 = sum3 = _weighted(weights[0] - weights[0], lines, 0, _PIXEL)
    for tap in range(taps):
        weight, at = weights[tap], lines + offsets[tap]
        if weight != 0:
            sum0 += _weighted(weight, at, _PIXEL, _PIXEL)
            sum1 += _weighted(weight, at + pitch, _PIXEL, _PIXEL)
            sum2 += _weighted(weight, at + 2 * pitch, _PIXEL, _PIXEL)
            sum3 += _weighted(weight, at + 3 * pitch, _PIXEL, _PIXEL)
    _store(out + starts[0], sum0, room)
    _store(out + starts[1], sum1, room)
    _store(out + starts[2], sum2, room)
    _store(out + starts[3], sum3, room)


def _filter(arrays: Any, shape: Any, rows: Any, columns: Any, corner: Any, pitch: int) -> None:
    """Filter down the columns into four `lines`, and then along those, unless `taps` is 0."""
    (image, out, lines, offsets), (height, width, channels), (top, left) = arrays, shape, corner
    (row_indices, row_weights, down, row_taps), (indices, weights, across, taps) = rows, columns
    size = across * channels
    start, end = (width * channels, 0) if taps else (0, size)
    for k in range(across * taps):
        offsets[k] = offset = min(max(indices[k] + left, 0), width - 1) * channels
        start, end = min(start, offset), max(end, offset + channels)
    sources, whole = offsets + across * taps, end - (end - start) % LANES
    starts = sources + row_taps
    for first in range(0, down, _ROWS):
        for row in range(_ROWS):
            y = min(first + row, down - 1)
            factors, starts[row] = row_weights + y * row_taps, y * size
            line = lines + row * pitch if taps else out + y * size
            for tap in range(row_taps):
                source = min(max(row_indices[y * row_taps + tap] + top, 0), height - 1)
                sources[tap] = source * width * channels
            for k in range(start, whole, LANES):
                _store(line + k, _down(image + k, sources, factors, row_taps, LANES), LANES)
            rest = _down(image + whole, sources, factors, row_taps, end - whole)
            _store(line + whole, rest, LANES if taps else end - whole)
        held = starts[0], starts[1], starts[2], starts[3]
        for x in range(across if taps else 0):
            places, factors = offsets + x * taps, weights + x * taps
            for c in range(0, channels, _PIXEL):
                at = x * channels + c
                _across(lines + c, pitch, places, factors, taps, out + at, held, size - at)


@functools.cache
def _function(*dtypes: np.dtype) -> Function:
    samples, factors, results, integers = (Address(None, one) for one in (*dtypes, _INTEGER))
    arrays, taps = (samples, results, results, integers), (integers, factors, 0, 0)
    return bind(_filter, (arrays, (0, 0, 0), taps, taps, (0, 0), 0), [], [])


def prepared(
    shape: tuple[int, ...],
    stored: np.dtype,
    rows: Any,
    columns: Any,
    dtype: np.dtype,
    corner: tuple[int, int],
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """See `resampler`. The arguments are packed here, where `bind` would do so for each image."""
    call, pitch = _function(stored, rows.weights.dtype, dtype).call, shape[1] * shape[2] + LANES
    others = _OTHERS.pack(*shape, *rows.words, *columns.words, *corner, pitch)
    before = _INTEGER.itemsize * (columns.indices.size + rows.indices.shape[1] + _ROWS)
    size = before + _ROWS * pitch * dtype.itemsize

    def resample(
        image: np.ndarray, out: np.ndarray, _kept_alive: Any = (rows, columns)
    ) -> np.ndarray:
        image, scratch = np.ascontiguousarray(image), np.empty(size, np.uint8)
        offsets = data_address(scratch)
        arrays = _ARRAYS.pack(data_address(image), data_address(out), offsets + before, offsets)
        call(arrays + others, 0, 0, 0)
        return out

    return resample
