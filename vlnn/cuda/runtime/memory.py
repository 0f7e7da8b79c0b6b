"""The allocator: the driver's stream-ordered pool, with a record of what each buffer is for."""

import gc
import sys
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from vlnn.base.errors import OutOfMemoryError
from vlnn.base.geometry import ceil_div
from vlnn.base.settings import format_bytes
from vlnn.base.site import Site, current
from vlnn.cuda.drivers.protocol import Driver
from vlnn.cuda.view import DeviceView

_ALIGNMENT = 16  # a kernel may read a whole vector at the end of an array
_LARGEST_KEPT_BLOCK = 16 << 20
_MAX_KEPT_BYTES = 128 << 20
# Below the peak, an allocation frees at most this many dead arrays, so as not to delay launches.
_COLLECTED_AT_ONCE = 4
_HUGE = 4 << 30

REDZONE = 512  # bytes on each side of a guarded buffer
POISON = 0xFFFADEAD  # a NaN in both float types, and not one that arithmetic makes

Request = tuple[int, str | None, Site | None]
"""A buffer's aligned size, and the op and site to name as its holder, if not the current site."""


class GpuMemory(NamedTuple):
    """Bytes of GPU memory."""

    in_use: int  # by live arrays
    held: int  # by vlnn's pool, in use or not
    peak: int  # the most that has been in use
    free: int  # on the device, outside any pool
    total: int


class Buffer:
    """An allocation, which lasts as long as some array refers to this."""

    __slots__ = ("__weakref__", "address", "derived", "exported", "number", "size")
    borrowed = read_only = False

    address: int
    number: int  # in the order of allocation, from 1
    size: int
    derived: "list[Buffer] | None"  # made from this buffer, and from all that share the list
    exported: bool  # another library has had its address, and may write to it at any time


def drop_derived(arrays: Iterable[Any]) -> None:
    """Must follow any work that may write into these arrays. Host arrays are passed over."""
    for array in arrays:
        if isinstance(owner := getattr(array, "_owner", None), Buffer) and owner.derived:
            owner.derived.clear()


class GuardedBuffer(Buffer):
    """A buffer that starts out as poison, between two redzones."""

    __slots__ = ("last_launch",)

    last_launch: Any


class _Allocation(weakref.ref):
    """The pool's record of a buffer. It outlives the buffer, until the memory is freed."""

    __slots__ = ("address", "op", "site", "size")

    address: int
    size: int  # 0 if it does not count as in use
    op: str | None
    site: Site | None

    def holder(self) -> str:
        if self.site is not None:
            return f"layer {self.site.layer!r}, {self.site.direction}"
        return f"results of {self.op}" if self.op else "parameters and other arrays"


class Pool:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.RLock()
        self._allocations: dict[int, _Allocation] = {}
        # A dying buffer only appends here. That runs no Python, so it needs no lock, and cannot
        # swallow a Ctrl-C as __del__ would.
        self._dead: deque[_Allocation] = deque()
        self._on_death = self._dead.append
        self._deferred: list[DeviceView] = []
        # Small blocks are kept by size, which spares small ops two calls to the driver.
        self._free_blocks: defaultdict[int, list[int]] = defaultdict(list)
        self._free_bytes = 0
        self._in_use = 0
        self._peak = 0
        self.count = 0

    def allocate_with_redzones(self, size: int, cap: int | None) -> Buffer:
        buffer: Any = self.allocate(size + 2 * REDZONE, cap, GuardedBuffer)
        self._driver.fill(buffer.address, POISON, ceil_div(size, 4) + REDZONE // 2)
        buffer.address, buffer.size, buffer.last_launch = buffer.address + REDZONE, size, None
        return buffer

    def buffers(self) -> list[Buffer | None]:
        with self._lock:
            return [allocation() for allocation in self._allocations.values()]

    def allocate(self, size: int, cap: int | None, kind: type[Buffer] = Buffer) -> Buffer:
        """`cap` limits all that is in use."""
        size = size + -size % _ALIGNMENT or _ALIGNMENT
        with self._lock:
            if self._dead or self._deferred:
                self._collect_for(size, 1, cap)
            address = self._take(size, cap) or self._take_after_emptying(size, cap)
            return self._enter(kind(), address, size, current.op, current.site)

    def allocate_each(
        self, requests: Sequence[Request], total: int, cap: int | None
    ) -> list[Buffer]:
        """A quicker `allocate`, for `total` bytes in all. If it fails, `current` says where."""
        buffers, here = [], current.site
        with self._lock:
            if self._dead or self._deferred:
                self._collect_for(total, len(requests), cap)
            for size, op, site in requests:
                if (address := self._take(size, cap)) is None:
                    current.op, current.site = op, site or here
                    address = self._take_after_emptying(size, cap)
                buffers.append(self._enter(Buffer(), address, size, op, site or here))
        return buffers

    def allocate_uncounted(self, size: int) -> Buffer:
        """For a buffer's `derived`. It is held but not in use, since `empty` frees it."""
        with self._lock:
            self._collect()
            if (address := self._driver.allocate(size)) is None:
                raise self._out_of_memory(size, None)
            return self._enter(Buffer(), address, 0, current.op, current.site)

    def _enter(
        self, buffer: Buffer, address: int, size: int, op: str | None, site: Site | None
    ) -> Buffer:
        allocation = _Allocation(buffer, self._on_death)
        buffer.address = allocation.address = address
        buffer.size = allocation.size = size
        buffer.number = self.count = self.count + 1
        buffer.derived, buffer.exported = None, False
        allocation.op, allocation.site = op, site
        self._allocations[address] = allocation
        self._in_use += size
        if self._in_use > self._peak:
            self._peak = self._in_use
        return buffer

    def drop_later(self, arrays: Iterable[DeviceView]) -> None:
        """Free these during later allocations, when the GPU has work to do meanwhile."""
        self._deferred += arrays

    def empty(self) -> None:
        """Return all that is not in use to the device."""
        with self._lock:
            for buffer in self.buffers():
                if buffer and buffer.derived:
                    buffer.derived.clear()
            self._collect()
            self._release_free_blocks()
            self._driver.trim()

    def report(self, reset_peak: bool = False) -> GpuMemory:
        with self._lock:
            self._collect()
            held, free, total = self._driver.memory()
            report = GpuMemory(self._in_use, held, self._peak, free, total)
            if reset_peak:
                self._peak = self._in_use
        return report

    def _take_after_emptying(self, size: int, cap: int | None) -> int:
        gc.collect()
        self.empty()
        if (address := self._take(size, cap)) is None:
            self._driver.trim()  # a pool that fails to grow keeps all that it got on the way
            raise self._out_of_memory(size, cap)
        return address

    def _take(self, size: int, cap: int | None) -> int | None:
        if cap is not None and self._in_use + size > cap:
            return None
        if spare := self._free_blocks.get(size):
            self._free_bytes -= size
            return spare.pop()
        if size >= _HUGE:  # before it failed, the pool would take all the GPU's memory
            held, free, _ = self._driver.memory()
            if size > held - self._in_use + free:
                return None
        return self._driver.allocate(size)

    def _release_free_blocks(self, down_to: int = 0) -> None:
        """The largest first, which takes the fewest calls."""
        for size in sorted(self._free_blocks, reverse=True):
            if self._free_bytes <= down_to:
                break
            addresses = self._free_blocks[size]
            del self._free_blocks[size]
            self._free_bytes -= size * len(addresses)
            for address in addresses:
                self._driver.free(address)

    def _collect_for(self, size: int, buffers: int, cap: int | None) -> None:
        roomy = cap is None and self._in_use + size <= self._peak
        self._collect(buffers * _COLLECTED_AT_ONCE if roomy else sys.maxsize)

    def _collect(self, most: int = sys.maxsize) -> None:
        del self._deferred[-most:]
        while self._dead and most:
            most -= 1
            allocation = self._dead[0]  # no call in the next two lines, so Ctrl-C cannot part them
            del self._dead[0], self._allocations[allocation.address]
            self._in_use -= allocation.size
            if 0 < allocation.size <= _LARGEST_KEPT_BLOCK:
                self._free_blocks[allocation.size].append(allocation.address)
                self._free_bytes += allocation.size
            else:
                self._driver.free(allocation.address)
        if self._free_bytes > _MAX_KEPT_BYTES:  # sizes that are still in use will be kept again
            self._release_free_blocks(_MAX_KEPT_BYTES // 2)

    def _out_of_memory(self, wanted: int, cap: int | None) -> OutOfMemoryError:
        report = self.report()
        sizes: Counter[str] = Counter()
        for allocation in self._allocations.values():
            sizes[allocation.holder()] += allocation.size
        capped = cap is not None and cap - report.in_use < report.free
        free = max(cap - report.in_use, 0) if cap is not None and capped else report.free
        room = f"under the memory setting of {format_bytes(cap or 0)}" if capped else "on the GPU"
        holders = tuple(sizes.most_common(5))
        error = OutOfMemoryError(
            f"{current.op or 'An array'} wants {format_bytes(wanted)}, but vlnn holds "
            f"{format_bytes(report.in_use)} and only {format_bytes(free)} is free {room}."
            + ("\nLargest holders:" if holders else "")
            + "".join(f"\n  {format_bytes(size):>10}  {holder}" for holder, size in holders)
            + "\nUse a smaller batch or sub-batches, or evaluate a large image in tiles."
        )
        error.wanted, error.held, error.free, error.holders = wanted, report.in_use, free, holders
        return error


class BlockCounters(DeviceView):
    """Atomic counters that tell a kernel which block finishes last. It leaves them at zero."""

    __slots__ = ()
    COUNT = 1024

    def __new__(cls, driver: Driver) -> Self:
        address = driver.allocate(4 * cls.COUNT)
        if address is None:
            raise OutOfMemoryError("The GPU has no free memory at all; other programs hold it.")
        driver.fill(address, 0, cls.COUNT)
        return cls._view(None, address, np.dtype(np.int32), (cls.COUNT,))
