"""A computation's allocations and launches, which can be repeated without the code that made them.

A launch list holds no memory. It numbers the buffers that it uses, called *regions*, the inputs
first. A `Schedule` or a `CudaGraph` runs it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vlnn.base.site import Site
from vlnn.cuda.drivers.protocol import KernelNode, Relocation
from vlnn.cuda.runtime.faults import LaunchRecord
from vlnn.cuda.view import DeviceView

Owners = list[Any]
Addresses = list[int]

Builder = Callable[[Owners, Addresses], Any]
"""Rebuilds a recorded value, with its arrays at this run's addresses."""

FIRST_INPUT = 2  # entries 0 and 1 of the addresses hold the breadcrumb and the launch's number


class RecordedLaunch(NamedTuple):
    """A launch, with the relocations that say which of its values are addresses."""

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
    allocations: tuple[tuple[int, int], ...] = ()  # the regions that it uses first, with sizes
    frees: tuple[int, ...] = ()  # and those that it uses last


class LaunchList(NamedTuple):
    entries: list[Entry]
    regions: int
    results: Builder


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
