"""Host copies of GPU arrays that outlive a lost context, made while the device computes."""

import contextlib
from typing import NamedTuple

import numpy as np

from vlnn.base.backend import Array
from vlnn.cuda.array.core import dense, from_host
from vlnn.cuda.drivers.protocol import DriverError
from vlnn.cuda.runtime.device import gpu

_ALIGNMENT = 64
_QUICK_BYTES = 16 << 20  # less than this is not worth overlapping
_COPIES_IN_A_STEP = 16


class MirroredArray(NamedTuple):
    """Where an array lies in the mirror."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype


class HostMirror:
    """Pinned memory that receives sets of arrays. For each set: `add` them, `start`, `finish`.

    The arrays must not be written to until `finish` returns.
    """

    def __init__(self) -> None:
        self._device = gpu()
        self._host = np.zeros(0, np.uint8)
        self._end_flag = from_host(np.ones(1, np.uint8))  # copied to byte 0 after the rest
        self._added: list[tuple[int, int, Array]] = []
        self._copies: list[tuple[int, int, Array]] = []
        self._queued = 0

    @property
    def is_whole(self) -> bool:
        """Whether the last set arrived. If not, some of its arrays are those of the set before."""
        return bool(self._host[0])

    @property
    def is_behind(self) -> bool:
        """Whether `advance` has copies left to queue."""
        return self._queued < len(self._copies)

    def add(self, array: Array) -> MirroredArray:
        array = dense(array)
        start = self._added[-1][1] if self._added else 1
        start += -start % _ALIGNMENT
        self._added.append((start, start + array.nbytes, array))
        return MirroredArray(start, array.shape, array.strides, array.dtype)

    def start(self, overlap: bool) -> None:
        """Copy the arrays as all the work queued so far leaves them."""
        added, self._added = self._added, []
        device, size = self._device, added[-1][1] if added else 1
        if size > self._host.size:
            self.close()
            self._host, _ = device.checked(device.driver.map_host, size + size // 8)
            overlap = False  # there is no earlier set to fall back on
        device.checked(device.driver.begin_copies)
        self._host[0] = 0
        self._copies, self._queued = [*added, (0, 1, self._end_flag)], 0
        if not overlap or size < _QUICK_BYTES:
            self.finish()

    def advance(self, count: int = _COPIES_IN_A_STEP) -> None:
        """Queue some more copies. Queueing all at the start would leave the device idle."""
        device = self._device
        for start, end, array in self._copies[self._queued : self._queued + count]:
            device.checked(device.driver.download_async, self._host[start:end], array._address)
        self._queued += count

    def finish(self) -> None:
        if self._copies:
            try:
                self.advance(len(self._copies))
                self._device.checked(self._device.driver.wait_for_copies)
            finally:
                self._copies = []

    def read(self, mirrored: MirroredArray) -> np.ndarray:
        start, shape, strides, dtype = mirrored
        return np.ndarray(shape, dtype, self._host, start, strides).copy("K")

    def close(self) -> None:
        """Unlock the pages, which stay readable."""
        if self._host.size:
            with contextlib.suppress(DriverError):  # a lost context has unpinned them already
                self._device.driver.wait_for_copies()
                self._device.driver.unmap_host(self._host)
