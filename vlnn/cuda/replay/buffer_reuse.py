"""Lets a launch list's temporaries share buffers. An allocation costs the host more than a launch.

Joining the buffers into arenas would save more allocations. But the driver's pool, which earlier
runs have cut up, would then hold an eighth more memory for ResNet-50.
"""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlnn.cuda.replay.launch_list import EagerCall, Entry, LaunchList, RecordedLaunch


class Lifetime(NamedTuple):
    """A region that a launch list allocates, and the entries that use it first and last."""

    region: int
    size: int
    first: int
    last: int  # for a result, one past the end


def temporaries(launches: LaunchList) -> list[Lifetime]:
    """The regions that only launches see, in the order of their first use."""
    entries = launches.entries
    calls = [entry.work for entry in entries if type(entry.work) is EagerCall]
    shown = {region for call in calls for region in call.inputs_used}  # the call may keep them
    made = _lifetimes(entries, [entry.allocations for entry in entries])
    return [one for one in made if one.last < len(entries) and one.region not in shown]


def _lifetimes(entries: list[Entry], made: Sequence[Sequence[tuple[int, int]]]) -> list[Lifetime]:
    last = {region: k for k, entry in enumerate(entries) for region in entry.frees}
    return [
        Lifetime(region, size, k, last.get(region, len(made)))
        for k, regions in enumerate(made)
        for region, size in regions
    ]


def headroom(entries: list[Entry]) -> np.ndarray:
    """At each entry, how many bytes more could be held without raising the peak."""
    calls = [entry.work if type(entry.work) is EagerCall else None for entry in entries]
    made = [
        [*entry.allocations, *(output[1:] for output in (call.outputs if call else ()))]
        for entry, call in zip(entries, calls, strict=True)
    ]
    held = np.zeros(len(entries), np.int64)
    for lifetime in _lifetimes(entries, made):
        held[lifetime.first : lifetime.last + 1] += lifetime.size
    room = held.max(initial=0) - held
    room[[bool(call and call.allocates) for call in calls]] = 0
    return room


def _buffers(launches: LaunchList) -> tuple[list[Lifetime], dict[int, int]]:
    """The shared buffers, each named for its first temporary; and each temporary's buffer.

    A temporary takes the dead buffer that fits it best, if the peak then stays the same.
    """
    room, homes = headroom(launches.entries), {}
    busy: list[tuple[int, Lifetime]] = []  # a heap, by the last entry
    idle: list[tuple[int, int, Lifetime]] = []  # by size, and the latest to die first
    for own in temporaries(launches):
        while busy and busy[0][0] < own.first:
            dead = heapq.heappop(busy)[1]
            bisect.insort(idle, (dead.size, -dead.last, dead))
        buffer = own
        if (best := bisect.bisect_left(idle, (own.size,))) < len(idle):
            dead = idle[best][2]
            before, during = room[dead.last + 1 : own.first], room[own.first : own.last + 1]
            if (before >= dead.size).all() and during.min() >= dead.size - own.size:
                before -= dead.size
                during -= dead.size - own.size
                buffer = idle.pop(best)[2]._replace(last=own.last)
        homes[own.region] = buffer.region
        heapq.heappush(busy, (own.last, buffer))
    return [one[1] for one in busy] + [one[2] for one in idle], homes


def with_buffer_reuse(launches: LaunchList) -> LaunchList:
    """The same launches, with fewer allocations."""
    buffers, homes = _buffers(launches)
    frees = defaultdict(list)
    for buffer in buffers:
        frees[buffer.last].append(buffer.region)
    entries = [
        entry._replace(
            work=_moved(entry.work, homes) if type(entry.work) is RecordedLaunch else entry.work,
            allocations=tuple((r, size) for r, size in entry.allocations if homes.get(r, r) == r),
            frees=(*frees[k], *(region for region in entry.frees if region not in homes)),
        )
        for k, entry in enumerate(launches.entries)
    ]
    return launches._replace(entries=entries)


def _moved(launch: RecordedLaunch, homes: dict[int, int]) -> RecordedLaunch:
    relocations = [(k, homes.get(region, region), at) for k, region, at in launch.relocations]
    return launch._replace(relocations=relocations)
