"""A launch list as one CUDA graph, for kernels so short that even bare launches would delay them.

A graph holds no memory between runs. Each run allocates its results and one arena for all that is
temporary, and updates the nodes whose addresses have changed. The pool mostly gives the same ones.
"""

import bisect
import functools
from collections.abc import Sequence
from typing import Any

from vlnn.base.errors import OutOfMemoryError
from vlnn.cuda.replay.buffer_reuse import Lifetime, temporaries
from vlnn.cuda.replay.launch_list import LaunchList, RecordedLaunch, input_regions
from vlnn.cuda.replay.schedule import Schedule
from vlnn.cuda.runtime.device import gpu
from vlnn.cuda.runtime.launch import launch_graph

ALIGNMENT = 512
_LARGEST_ARENA = 1 << 30  # with more data than this, launching is not what takes the time


def _place_in_arena(lifetimes: list[Lifetime]) -> tuple[dict[int, int], int]:
    """A place in an arena for each region, the largest first; and the arena's size."""
    placed: list[tuple[int, Lifetime]] = []
    for one in sorted(lifetimes, key=lambda one: -one.size):
        offset = 0
        for start, other in placed:
            if other.first <= one.last and one.first <= other.last and start < offset + one.size:
                end = start + other.size
                offset = max(offset, end + -end % ALIGNMENT)
        bisect.insort(placed, (offset, one))
    size = max((offset + one.size for offset, one in placed), default=0)
    return {one.region: offset for offset, one in placed}, size


class CudaGraph:
    def __init__(
        self,
        launches: LaunchList,
        recorded: list[RecordedLaunch],
        offsets: dict[int, int],
        arena: int,
    ) -> None:
        self._list, self._recorded, self._offsets, self._arena = launches, recorded, offsets, arena
        self._records = [one.record for one in recorded]
        allocations = (one for entry in launches.entries for one in entry.allocations)
        self._kept = [(region, size) for region, size in allocations if region not in offsets]
        self._addresses: list[int] = []
        device = gpu()
        for position, replay in enumerate(recorded):
            replay.node.values[:2] = device.history.graph_breadcrumb_address, position
        with device.lock:
            self._executable = device.checked(
                device.driver.make_graph, [one.node for one in recorded]
            )

    @functools.cached_property
    def _schedule(self) -> Schedule:
        return Schedule(self._list)

    def run(self, inputs: Sequence[Any], iteration: int) -> Any:
        device = gpu()
        owners, addresses = input_regions(inputs, self._list.regions)
        try:
            for region, size in self._kept:
                owners[region] = device.allocate(size)
                addresses[region] = owners[region].address
            arena = device.allocate(self._arena)
        except OutOfMemoryError:  # launch by launch may still fit, or will say which layer does not
            owners = []
        if not owners:
            return self._schedule.run(inputs, iteration)
        for region, offset in self._offsets.items():
            addresses[region] = arena.address + offset
        with device.lock:
            if addresses != self._addresses:
                device.checked(self._move, addresses)
            launch_graph(self._executable, self._records, iteration)
        return self._list.results(owners, addresses)

    def _move(self, addresses: list[int]) -> None:
        before, self._addresses = self._addresses, []  # an interruption leaves all to be redone
        moved = {k for k, address in enumerate(addresses) if not before or before[k] != address}
        for position, (_, node, relocations) in enumerate(self._recorded):
            changes = [(k, addresses[one] + at) for k, one, at in relocations if one in moved]
            if changes:
                for k, address in changes:
                    node.values[k] = address
                self._executable.update(position, node)
        self._addresses = addresses


def as_cuda_graph(launches: LaunchList) -> CudaGraph | None:
    """None if the list has eager calls, or if its data is large."""
    recorded = [entry.work for entry in launches.entries if isinstance(entry.work, RecordedLaunch)]
    if not recorded or len(recorded) < len(launches.entries):
        return None
    offsets, arena = _place_in_arena(temporaries(launches))
    return CudaGraph(launches, recorded, offsets, arena) if arena <= _LARGEST_ARENA else None
