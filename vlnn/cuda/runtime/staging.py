"""Pinned host memory, from which an upload is several times as fast."""

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from vlnn.cuda.drivers.protocol import Driver, DriverError
from vlnn.cuda.runtime.device import gpu

_MOST_PINNED_BYTES = 512 << 20
_spare: deque["_Pinned"] = deque(maxlen=1)  # pinning takes longer than an upload


class _Pinned:
    def __init__(self, size: int) -> None:
        self.device = device = gpu()
        self.bytes, _ = device.checked(device.driver.map_host, size)
        weakref.finalize(self, _unpin, device.driver, self.bytes).atexit = False


def _unpin(driver: Driver, host: np.ndarray) -> None:
    with contextlib.suppress(DriverError):  # a lost context has unpinned it already
        driver.unmap_host(host)


class Staging:
    """A float32 `array` to fill and upload. After `release`, its memory serves the next one."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        size, self._pinned = 4 * math.prod(shape), None
        if not 0 < size <= _MOST_PINNED_BYTES:
            self.array = np.empty(shape, np.float32)
            return
        with contextlib.suppress(IndexError):
            if (spare := _spare.pop()).device is gpu() and spare.bytes.size >= size:
                self._pinned = spare
        self._pinned = self._pinned or _Pinned(size)
        self.array = self._pinned.bytes[:size].view(np.float32).reshape(shape)

    def release(self) -> None:
        if self._pinned:
            _spare.append(self._pinned)


def upload_part(target: Any, source: np.ndarray, part: slice) -> None:
    """Fills part of a new `target` with no kernel. Both are row-major, of one shape and type."""
    gpu().upload(target._address + part.start * source.strides[0], source[part])


def staging_arrays(shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Endless `Staging` arrays. The memory of each serves again once its views are dead."""
    spare: list[Staging] = []
    while True:
        staging = spare.pop() if spare else Staging(shape)
        base = np.frombuffer(staging.array.data, np.float32)  # NumPy makes it every view's base
        weakref.finalize(base, spare.append, staging)
        yield base.reshape(shape)
