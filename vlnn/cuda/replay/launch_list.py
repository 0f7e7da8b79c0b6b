"""A computation's allocations and launches, which can be repeated without the code that made them.

A launch list holds no memory. It numbers the buffers that it uses, called *regions*, the inputs
first. Each run allocates a region just before its first use, and frees it after its last.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vlnn.base.site import Site, current
from vlnn.cuda.drivers.protocol import Function, KernelNode, Relocation
from vlnn.cuda.runtime.device import gpu
from vlnn.cuda.runtime.faults import LaunchRecord
from vlnn.cuda.runtime.launch import queue
from vlnn.cuda.view import DeviceView

Owners = list[Any]
Addresses = list[int]

Builder = Callable[[Owners, Addresses], Any]
"""Rebuilds a recorded value, with its arrays at this run's addresses."""

FIRST_INPUT = 2  # entries 0 and 1 of the addresses hold the breadcrumb and the launch's number


class RecordedLaunch(NamedTuple):
    """A launch, with the relocations that say which of its values are addresses."""

    bound: Function  # takes the regions' addresses for its values
    blocks: int
    record: LaunchRecord
    node: KernelNode
    relocations: list[Relocation]

    @property
    def regions(self) -> set[int]:
        return {region for _, region, _ in self.relocations}


class EagerCall(NamedTuple):
    """Python code that each run calls again."""

    function: Callable[..., Any]
    arguments: Builder
    inputs_used: list[int]  # the regions among them
    outputs: list[tuple[int, int, int]]  # the new regions among its results: position, region, size
    allocates: bool

    def run(self, owners: Owners, addresses: Addresses) -> None:
        results = arrays_in(self.function(*self.arguments(owners, addresses)))
        for position, region, _ in self.outputs:
            owners[region], addresses[region] = results[position]._owner, results[position]._address


class Entry(NamedTuple):
    work: RecordedLaunch | EagerCall
    op: str | None
    site: Site | None
    allocations: tuple[tuple[int, int], ...] = ()  # regions to allocate, with their sizes
    reuses: tuple[tuple[int, int], ...] = ()  # (region, the earlier one whose buffer it takes)
    frees: tuple[int, ...] = ()


class LaunchList(NamedTuple):
    entries: list[Entry]
    regions: int
    results: Builder

    def run(self, inputs: Sequence[Any], iteration: int | None = None) -> Any:
        """The inputs must be laid out and aligned like the recorded ones.

        With an `iteration`, errors name it and the layers that were recorded.
        """
        owners, addresses = input_regions(inputs, self.regions)
        run_entries(self.entries, owners, addresses, iteration)
        return self.results(owners, addresses)


def run_entries(
    entries: list[Entry], owners: Owners, addresses: Addresses, iteration: int | None
) -> None:
    device, outer, placed = gpu(), current.op, None
    try:
        for work, current.op, site, allocations, reuses, frees in entries:
            if site is not placed and iteration is not None:
                current.site, placed = site and Site(iteration, *site[1:]), site
            for region, size in allocations:
                owners[region] = device.allocate(size)
                addresses[region] = owners[region].address
            for region, earlier in reuses:
                owners[region], owners[earlier] = owners[earlier], None
                addresses[region] = addresses[earlier]
                device.pool.reattribute(addresses[region])
            if isinstance(work, RecordedLaunch):
                queue(device, work.bound, work.blocks, addresses, work.record)
            else:
                work.run(owners, addresses)
            for region in frees:
                owners[region] = None
    finally:
        current.op = outer


def input_regions(inputs: Sequence[Any], regions: int) -> tuple[Owners, Addresses]:
    """The owners and addresses of the inputs. A host array is stored as its own owner."""
    owners: Owners = [None] * regions
    addresses = [0] * regions
    for region, value in enumerate(inputs, FIRST_INPUT):
        if isinstance(value, DeviceView):
            owners[region], addresses[region] = value._owner, value._address
        else:
            owners[region] = value
    return owners, addresses


def arrays_in(value: Any) -> list[Any]:
    """The arrays of either device, in lists and tuples to any depth."""
    if type(value) in (list, tuple):
        return [array for item in value for array in arrays_in(item)]
    return [value] if hasattr(value, "strides") else []
