"""Puts a launch list's temporaries into few buffers, since an allocation costs more than a launch.

A temporary first takes over a dead one's buffer. The buffers are then joined into arenas. Each step
holds some memory for longer, and is taken only where the peak stays the same.
"""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vlnn.cuda.replay.launch_list import EagerCall, Entry, LaunchList, RecordedLaunch

ALIGNMENT = 512
_SMALL_ARENA = 16 << 20
_ARENAS_TRIED = 8  # the latest to have grown


class Lifetime(NamedTuple):
    """A region that a launch list allocates, and the entries that use it first and last."""

    region: int
    size: int
    first: int
    last: int  # for a result, one past the end


@dataclass
class _Buffer:
    size: int
    first: int
    last: int
    offsets: dict[int, int]  # of its regions; it takes the number of the first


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


def _absorb(buffer: _Buffer, later: _Buffer, offset: int, room: np.ndarray) -> bool:
    """Put `later` into `buffer` at this offset, if there is headroom for that."""
    size, last = max(buffer.size, offset + later.size), max(buffer.last, later.last)
    start = buffer.first if size > buffer.size else min(buffer.last + 1, later.first)
    left = room[start : last + 1] - size
    for part in buffer, later:
        left[max(part.first - start, 0) : part.last + 1 - start] += part.size
    if left.min() < 0:
        return False
    room[start : last + 1], buffer.size, buffer.last = left, size, last
    buffer.offsets |= {region: offset + own for region, own in later.offsets.items()}
    return True


def _reused(lifetimes: list[Lifetime], room: np.ndarray) -> list[_Buffer]:
    """Each temporary tries the dead buffer that fits it best."""
    buffers: list[_Buffer] = []
    busy: list[tuple[int, int]] = []  # a heap of each buffer's last entry, and its index
    idle: list[tuple[int, int, int]] = []  # size, minus the last entry, and index
    for region, size, first, last in lifetimes:
        while busy and busy[0][0] < first:
            end, index = heapq.heappop(busy)
            bisect.insort(idle, (buffers[index].size, -end, index))
        own, best = _Buffer(size, first, last, {region: 0}), bisect.bisect_left(idle, (size,))
        if best < len(idle) and _absorb(buffers[idle[best][2]], own, 0, room):
            heapq.heappush(busy, (last, idle.pop(best)[2]))
        else:
            heapq.heappush(busy, (last, len(buffers)))
            buffers.append(own)
    return buffers


def _joined(buffers: list[_Buffer], room: np.ndarray) -> list[_Buffer]:
    """No arena outgrows the largest buffer, since the driver's pool would have no gap for it."""
    largest = max([_SMALL_ARENA, *(buffer.size for buffer in buffers)])
    arenas: list[_Buffer] = []
    for buffer in buffers:
        for k in range(len(arenas))[::-1][:_ARENAS_TRIED]:
            offset = arenas[k].size + -arenas[k].size % ALIGNMENT
            if offset + buffer.size <= largest and _absorb(arenas[k], buffer, offset, room):
                arenas.append(arenas.pop(k))
                break
        else:
            arenas.append(buffer)
    return arenas


def with_buffer_reuse(launches: LaunchList) -> LaunchList:
    """The same launches, with fewer allocations."""
    room = headroom(launches.entries)
    places: dict[int, tuple[int, int]] = {}  # each temporary's arena, and its offset there
    allocations, frees = defaultdict(list), defaultdict(list)
    for arena in _joined(_reused(temporaries(launches), room), room):
        number = next(iter(arena.offsets))
        places |= {region: (number, offset) for region, offset in arena.offsets.items()}
        allocations[arena.first].append((number, arena.size))
        frees[arena.last].append(number)
    entries = [
        entry._replace(
            work=_moved(entry.work, places) if type(entry.work) is RecordedLaunch else entry.work,
            allocations=(*allocations[k], *(a for a in entry.allocations if a[0] not in places)),
            frees=(*frees[k], *(region for region in entry.frees if region not in places)),
        )
        for k, entry in enumerate(launches.entries)
    ]
    return launches._replace(entries=entries)


def _moved(launch: RecordedLaunch, places: dict[int, tuple[int, int]]) -> RecordedLaunch:
    relocations = []
    for position, region, offset in launch.relocations:
        arena, start = places.get(region, (region, 0))
        relocations.append((position, arena, start + offset))
    return launch._replace(relocations=relocations)
