"""Runs a launch list. Its launches are queued in groups, so that Python does little for each.

A group's buffers are all allocated before its first launch, and freed after its last. So a group
ends where one more allocation would raise the peak of memory.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vlnn.base.site import Site, current
from vlnn.cuda.drivers.protocol import BoundLaunches
from vlnn.cuda.replay.buffer_reuse import headroom, with_buffer_reuse
from vlnn.cuda.replay.launch_list import (
    Addresses,
    EagerCall,
    Entry,
    LaunchList,
    Owners,
    RecordedLaunch,
    input_regions,
)
from vlnn.cuda.runtime.device import gpu
from vlnn.cuda.runtime.faults import LaunchRecord, timestamp_marker
from vlnn.cuda.runtime.launch import queue
from vlnn.cuda.runtime.memory import Request

# Groups start short and double, since an idle GPU waits for the first one's allocations.
_FIRST_GROUP, _LARGEST_GROUP = 4, 32


class Group(NamedTuple):
    new: list[int]  # the regions to allocate
    requests: list[Request]  # one for each of them
    size: int  # of them all
    op: str | None  # of its last entry
    site: Site | None
    work: BoundLaunches | EagerCall
    records: list[LaunchRecord]  # none for an eager call
    frees: list[int]
    regions: set[int]  # that its launches use


class Schedule:
    def __init__(self, launches: LaunchList) -> None:
        entries = _without_markers(with_buffer_reuse(launches).entries)
        self.groups = list(map(_group, _parts(entries)))
        self.regions, self.results = launches.regions, launches.results

    def run(self, inputs: Sequence[Any], iteration: int | None = None) -> Any:
        """The inputs must be laid out and aligned like the recorded ones.

        With an `iteration`, errors name it and the layers that were recorded.
        """
        owners, addresses = input_regions(inputs, self.regions)
        run_groups(self.groups, owners, addresses, iteration)
        return self.results(owners, addresses)


def _without_markers(entries: list[Entry]) -> list[Entry]:
    """Where a launch follows a `timestamp_marker`, it writes that timestamp itself."""
    kept: list[Entry] = []
    for entry in entries:
        marker, work = kept[-1] if kept and _is_marker(kept[-1]) else None, entry.work
        if marker and isinstance(work, RecordedLaunch) and not _is_marker(entry):
            assert isinstance(marker.work, RecordedLaunch)
            work = work._replace(relocations=work.relocations + marker.work.relocations)
            kept[-1] = entry._replace(work=work)
        else:
            kept.append(entry)
    return kept


def _is_marker(entry: Entry) -> bool:
    is_bare = not (entry.allocations or entry.frees)
    return (
        is_bare and type(entry.work) is RecordedLaunch and entry.work.record[0] is timestamp_marker
    )


def _parts(entries: list[Entry]) -> Iterator[list[Entry]]:
    start, longest, room = 0, _FIRST_GROUP, headroom(entries)
    while start < len(entries):
        end, spare = start + 1, room[start]
        for entry in entries[end : start + longest]:
            spare -= sum(size for _, size in entry.allocations)
            if spare < 0 or EagerCall in (type(entry.work), type(entries[start].work)):
                break
            end += 1
        yield entries[start:end]
        start, longest = end, min(2 * longest, _LARGEST_GROUP)


def _group(entries: list[Entry]) -> Group:
    new = [region for entry in entries for region, _ in entry.allocations]
    requests = [(size, entry.op, entry.site) for entry in entries for _, size in entry.allocations]
    before = new, requests, sum(size for size, *_ in requests), entries[-1].op, entries[-1].site
    frees = [region for entry in entries for region in entry.frees]
    if isinstance(call := entries[0].work, EagerCall):
        return Group(*before, call, [], frees, set())
    launches = [entry.work for entry in entries if isinstance(entry.work, RecordedLaunch)]
    # Addresses 0 and 1 are the breadcrumb and the number of the group's first launch.
    bound = gpu().driver.bind(
        [(one.node, [(0, 0, 0), (1, 1, k), *one.relocations]) for k, one in enumerate(launches)]
    )
    regions = {region for one in launches for region in one.regions}
    return Group(*before, bound, [one.record for one in launches], frees, regions)


def run_groups(
    groups: list[Group], owners: Owners, addresses: Addresses, iteration: int | None
) -> None:
    device, outer = gpu(), current.op
    try:
        for new, requests, size, op, site, work, records, frees, _ in groups:
            if new:
                buffers = device.allocate_each(requests, size)
                for region in reversed(new):
                    addresses[region], owners[region] = buffers[-1].address, buffers.pop()
            current.op = op
            if iteration is not None:
                current.site = site and Site(iteration, *site[1:])
            if isinstance(work, EagerCall):
                work.run(owners, addresses)
            else:
                queue(device, records, iteration, work, addresses)
            for region in frees:
                owners[region] = None
    finally:
        current.op = outer
        if iteration is not None and current.site:  # the pool may have set a recorded one
            current.site = current.site._replace(iteration=iteration)
