"""Resizing and colour kernels. They release the GIL, so that threads read images in parallel.

Python is several times slower on threads that take turns with the GIL. So a call is prepared from
the image's shape, which one thread can do for a whole batch, and then needs little Python.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from matlab_compat.images.resize import KERNELS, filter_taps, mirrored
from vlnn.base.interpreter import data_address

Step = Callable[[np.ndarray], np.ndarray]


class Filter:
    """For each output sample, a row of input positions and a row of their weights."""

    def __init__(self, indices: np.ndarray, weights: np.ndarray, dtype: type) -> None:
        used = weights.any(axis=0)
        self.indices = np.ascontiguousarray(indices[:, used], np.int64)
        self.weights: np.ndarray = np.ascontiguousarray(weights[:, used], dtype)
        self.words = data_address(self.indices), data_address(self.weights), *self.weights.shape


def resampler(
    shape: tuple[int, ...],
    stored: np.dtype,
    rows: Filter,
    columns: Filter,
    dtype: np.dtype,
    corner: tuple[int, int] = (0, 0),
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A function that filters an H x W x C image of type `stored` into a contiguous `out`.

    The indices count from `corner`, and are clamped at the edges. Each pass sums in the type of the
    weights, and rounds to `dtype`, which is that of `out`. If `columns` has no taps at all, the
    second pass is left out.
    """
    from vlnn.images.separable import prepared

    return prepared(shape, stored, rows, columns, dtype, corner)


@functools.lru_cache(maxsize=16)
def _identity(count: int) -> Filter:
    return Filter(np.arange(count).reshape(-1, 1), np.ones((count, 1)), float)


@functools.lru_cache(maxsize=1024)
def crop_taps(length: int, count: int, method: str, flip: bool) -> Filter:
    """MatConvNet's float32 taps, from a crop of `length` samples to `count`."""
    same = length == count
    taps = _identity(count) if same else filter_taps(count, count / length, KERNELS[method])
    step = -1 if flip else 1
    return Filter(taps.indices[::step], taps.weights[::step], np.float32)


@functools.lru_cache(maxsize=1024)
def _imresize_taps(length: int, count: int, kept: int, method: str) -> Filter:
    indices, weights = filter_taps(count, count / length, KERNELS[method], method != "nearest")
    middle = slice((count - kept) // 2, (count - kept) // 2 + kept)
    return Filter(mirrored(indices[middle], length), weights[middle], float)


def imresize_and_crop(
    shape: tuple[int, ...],
    stored: np.dtype,
    whole: list[int],
    kept: tuple[int, ...],
    method: str,
    dtype: np.dtype,
) -> Step:
    """Gives the central part of `imresize(image.astype(dtype), whole, method)`, bit for bit."""
    height, width, channels = shape
    rows = _imresize_taps(height, whole[0], kept[0], method)
    columns = _imresize_taps(width, whole[1], kept[1], method)
    result, narrow = (*kept, channels), (height, kept[1], channels)
    if whole[1] / width >= whole[0] / height:  # imresize starts with the axis that shrinks most
        both = resampler(shape, stored, rows, columns, dtype)
        return lambda image: both(image, np.empty(result, dtype))
    across = resampler(shape, stored, _identity(height), columns, dtype)
    no_taps = np.zeros((kept[1], 0))
    down = resampler(narrow, dtype, rows, Filter(no_taps, no_taps, float), dtype)
    return lambda image: down(across(image, np.empty(narrow, dtype)), np.empty(result, dtype))


def _change_colours(
    image: Any, average: Any, contrast: float, shift: Any, saturation: float
) -> None:
    height, width, channels = image.shape
    down, across = len(average) > 1, average.shape[1] > 1
    for c in range(channels):
        total = 0.0
        for y in range(height):
            for x in range(width):
                image[y, x, c] -= average[y * down, x * across, c]
                total += image[y, x, c]
        shift[c] += (1 - contrast) * total / (height * width)
    if contrast == 1 and saturation == 1 and shift[0] == shift[1] == shift[2] == 0:
        return
    for y in range(height):
        for x in range(width):
            grey = 0.0
            for c in range(channels):
                grey += contrast * image[y, x, c] + shift[c]
            grey *= (1 - saturation) / channels
            for c in range(channels):
                image[y, x, c] = saturation * (contrast * image[y, x, c] + shift[c]) + grey


def colour_changer(
    image: np.ndarray, average: np.ndarray, contrast: float, shift: np.ndarray, saturation: float
) -> Callable[[], None]:
    """In place: subtract `average`, scale the contrast, add `shift`, and scale the saturation."""
    from vlnn.cpu.compile import bind

    args, words = (image, average, contrast, shift.copy(), saturation), list[int]()
    function = bind(_change_colours, args, words, [])

    def change(_kept_alive: Any = args) -> None:
        function.call_with(words, 0, 0)

    return change
