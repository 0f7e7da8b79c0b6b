"""A computation's allocations and launches, which can be repeated without the code that made them.

A tape holds no memory. It numbers its *regions*, the inputs first; each time that it is played, it
allocates a region just before the first use, and lets go of it after the last.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vlnn.base.site import Site, current
from vlnn.cuda.device import Gpu, gpu
from vlnn.cuda.driver import Function, Queued
from vlnn.cuda.faults import Record
from vlnn.cuda.launch import queue
from vlnn.cuda.storage import Strided

Owners = list[Any]
Addresses = list[int]

Builder = Callable[[Owners, Addresses], Any]
"""Makes a value, with its arrays in the regions as they lie this time."""


class Replay(NamedTuple):
    """A launch, whose `references` each give a value's position, its region and its offset."""

    queued: Queued
    record: Record
    references: list[tuple[int, int, int]]
    narrowed: Function  # takes just the breadcrumb and those values

    def run(self, device: Gpu, owners: Owners, addresses: Addresses) -> None:
        queued, record, references, function = self
        values = [0, 0]
        for _, region, offset in references:
            values.append(addresses[region] + offset)
        queue(device, function, queued.blocks, values, record)


class Call(NamedTuple):
    """Code that is run afresh. `adopted` gives the regions that its results bring, by position."""

    function: Callable[..., Any]
    arguments: Builder
    adopted: list[tuple[int, int]]

    def run(self, device: Gpu, owners: Owners, addresses: Addresses) -> None:
        results = arrays_in(self.function(*self.arguments(owners, addresses)))
        for position, region in self.adopted:
            owners[region], addresses[region] = results[position]._owner, results[position]._address


class Entry(NamedTuple):
    work: Replay | Call
    op: str | None
    site: Site | None
    fresh: list[tuple[int, int]]  # regions, with their sizes
    spent: list[int]


class Tape(NamedTuple):
    entries: list[Entry]
    regions: int
    results: Builder

    def play(self, inputs: Sequence[Any], iteration: int | None = None) -> Any:
        """The inputs must be laid out and aligned like those that were noted.

        With an `iteration`, the work is placed in the layers in which it was noted.
        """
        device = gpu()
        owners, addresses = places_of(inputs, self.regions)
        outer, placed = current.op, None
        try:
            for work, current.op, site, fresh, spent in self.entries:
                if iteration is not None and site is not placed:
                    current.site, placed = site and Site(iteration, *site[1:]), site
                for region, size in fresh:
                    owners[region] = device.allocate(size)
                    addresses[region] = owners[region].address
                work.run(device, owners, addresses)
                for region in spent:
                    owners[region] = None
        finally:
            current.op = outer
        return self.results(owners, addresses)


def places_of(inputs: Sequence[Any], regions: int) -> tuple[Owners, Addresses]:
    """Where the regions lie so far. An input on the host stands in the place of its owner."""
    owners: Owners = [None] * regions
    addresses = [0] * regions
    for region, value in enumerate(inputs):
        if isinstance(value, Strided):
            owners[region], addresses[region] = value._owner, value._address
        else:
            owners[region] = value
    return owners, addresses


def arrays_in(value: Any) -> list[Any]:
    """The arrays of either device, in lists and tuples to any depth."""
    if type(value) in (list, tuple):
        return [array for item in value for array in arrays_in(item)]
    return [value] if hasattr(value, "strides") else []
