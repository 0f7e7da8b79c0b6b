"""Lets a launch list reuse its own buffers. An allocation costs the host more than a launch."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlnn.cuda.replay.launch_list import EagerCall, LaunchList


class Lifetime(NamedTuple):
    """A region that a launch list allocates, and the entries that use it first and last."""

    region: int
    size: int
    first: int
    last: int  # for a result, one past the end


def lifetimes(launches: LaunchList) -> list[Lifetime]:
    """Of the regions that launches write first, in that order."""
    return _lifetimes(launches, [entry.allocations for entry in launches.entries])


def _lifetimes(launches: LaunchList, made: Sequence[Sequence[tuple[int, int]]]) -> list[Lifetime]:
    last = {region: k for k, entry in enumerate(launches.entries) for region in entry.frees}
    return [
        Lifetime(region, size, k, last.get(region, len(made)))
        for k, regions in enumerate(made)
        for region, size in regions
    ]


def _headroom(launches: LaunchList) -> np.ndarray:
    """At each entry, how many bytes more could be held without raising the peak."""
    works = [entry.work for entry in launches.entries]
    outputs = [
        [one[1:] for one in work.outputs] if type(work) is EagerCall else [] for work in works
    ]
    held = np.zeros(len(works), np.int64)
    for lifetime in lifetimes(launches) + _lifetimes(launches, outputs):
        held[lifetime.first : lifetime.last + 1] += lifetime.size
    room = held.max(initial=0) - held
    room[[type(work) is EagerCall and work.allocates for work in works]] = 0
    return room


def plan_reuse(launches: LaunchList) -> tuple[dict[int, int], np.ndarray]:
    """For each region that can take over a dead one's buffer, that region; and the headroom left.

    It takes the best fit. A result must fit exactly, since it would hold the excess for long.
    """
    calls = [entry.work for entry in launches.entries if type(entry.work) is EagerCall]
    shown = {region for call in calls for region in call.inputs_used}  # the call may keep them
    spans = {lifetime.region: lifetime for lifetime in lifetimes(launches)}
    room, sources = _headroom(launches), {}
    idle: list[tuple[int, int, int]] = []  # size, minus the entry that freed it, and region
    for k, entry in enumerate(launches.entries):
        for region, size in entry.allocations:
            if (best := bisect.bisect_left(idle, (size,))) == len(idle):
                continue
            dead, last = spans[idle[best][2]], spans[region].last
            excess, is_temporary = dead.size - size, last < len(room) and region not in shown
            before, during = room[dead.last + 1 : k], room[k : last + 1]
            fits = (before >= dead.size).all() and during.min() >= excess
            if fits and (is_temporary or not excess):
                before -= dead.size
                during -= excess
                sources[region] = idle.pop(best)[2]
                spans[region] = spans[region]._replace(size=dead.size)
        for region in entry.frees:
            if region in spans and region not in shown:
                bisect.insort(idle, (spans[region].size, -k, region))
    return sources, room
