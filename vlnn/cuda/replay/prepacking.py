"""Keeps packed filters between the runs of a launch list, for as long as the weights stay the same.

The list's packing launches are moved to its start, and write into one arena. Only the weights'
buffers hold that arena, as their `derived`. Anything that could write into a buffer clears its
`derived`, and so does the pool when it is short of memory. The next run then packs again.
"""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from vlnn.base.errors import OutOfMemoryError
from vlnn.base.settings import settings
from vlnn.cuda.replay.cuda_graph import ALIGNMENT, CudaGraph, as_cuda_graph
from vlnn.cuda.replay.launch_list import FIRST_INPUT, Entry, LaunchList, RecordedLaunch
from vlnn.cuda.replay.schedule import Schedule
from vlnn.cuda.runtime.device import gpu
from vlnn.cuda.runtime.memory import Buffer, drop_derived
from vlnn.cuda.view import DeviceView


def _regions(entry: Entry) -> set[int]:
    assert isinstance(entry.work, RecordedLaunch)
    return entry.work.regions


def _is_packing(entry: Entry) -> bool:
    return isinstance(entry.work, RecordedLaunch) and entry.work.record[0].packs


def _packed_weights(launches: LaunchList, weights: set[int]) -> dict[int, int]:
    """The sizes of the regions that are packed from `weights` alone, and after that only read."""
    users: defaultdict[int, list[Entry]] = defaultdict(list)
    for entry in launches.entries:
        for region in _regions(entry):
            users[region].append(entry)
    sizes, room = {}, settings().workspace
    for region, size in (one for entry in launches.entries for one in entry.allocations):
        packings, padded = list(filter(_is_packing, users[region])), size + -size % ALIGNMENT
        come_first = packings and all(map(_is_packing, users[region][: len(packings)]))
        constant = all(_regions(entry) - weights == {region} for entry in packings)
        if come_first and constant and padded <= room:
            sizes[region], room = padded, room - padded
    return sizes


def _fastest(launches: LaunchList) -> CudaGraph | Schedule:
    return as_cuda_graph(launches) or Schedule(launches)


class PrepackedList:
    """A launch list that only reads its inputs, so running it clears no buffer's `derived`."""

    def __init__(self, launches: LaunchList, sizes: dict[int, int]) -> None:
        self._list, self._sizes, packings, rest = launches, sizes, [], []
        for entry in launches.entries:
            if _is_packing(entry) and _regions(entry) & sizes.keys():
                packings.append(entry._replace(allocations=(), frees=()))
            else:
                rest.append(entry)
        sources = set().union(*map(_regions, packings)) - sizes.keys()
        self._sources = [region - FIRST_INPUT for region in sources]
        self._packings = Schedule(LaunchList(packings, launches.regions, lambda *_: None))
        self._rest: CudaGraph | Schedule | None = _fastest(launches._replace(entries=rest))
        self._arena: weakref.ref[Buffer] | None = None  # set once it is filled
        self._addresses: list[int] = []  # of the weights that it was packed from
        self._packed: list[DeviceView | None] = []  # the regions after the inputs

    @functools.cached_property
    def _whole(self) -> Schedule:
        return Schedule(self._list)

    def run(self, inputs: Sequence[Any], iteration: int) -> Any:
        if self._rest is not None:
            with contextlib.suppress(OutOfMemoryError):
                return self._run_rest(self._rest, inputs, iteration)
        self._rest = None  # there is only room to pack one layer's filters at a time
        return self._whole.run(inputs, iteration)

    def _run_rest(self, rest: CudaGraph | Schedule, inputs: Sequence[Any], iteration: int) -> Any:
        weights, arena = [inputs[k] for k in self._sources], self._arena and self._arena()
        addresses = [weight._address for weight in weights]
        if (
            arena is None
            or addresses != self._addresses
            or any(arena not in (weight._owner.derived or ()) for weight in weights)
        ):
            arena = self._arena = None
            arena = self._pack(inputs, weights, iteration)
            self._arena, self._addresses = weakref.ref(arena), addresses
        return rest.run([*inputs, *self._packed], iteration)

    def _pack(self, inputs: Sequence[Any], weights: list[DeviceView], iteration: int) -> Buffer:
        drop_derived(weights)
        arena = gpu().checked(gpu().pool.allocate_uncounted, sum(self._sizes.values()))
        if not any(weight._owner.exported for weight in weights):
            derived = [arena]  # set before packing, so that another thread's later write clears it
            for weight in weights:
                weight._owner.derived = derived
        first, address = FIRST_INPUT + len(inputs), arena.address
        self._packed = [None] * (self._list.regions - first)
        for region, size in self._sizes.items():
            self._packed[region - first] = DeviceView._view(None, address, np.dtype("u1"), (size,))
            address += size
        self._packings.run([*inputs, *self._packed], iteration)
        return arena


def for_prediction(
    launches: LaunchList, weights: Collection[int]
) -> PrepackedList | CudaGraph | Schedule:
    """weights: the positions of the inputs that seldom change, and that the list never writes."""
    # An eager call has effects, so its list could not start again after running out of memory.
    repeatable = all(type(entry.work) is RecordedLaunch for entry in launches.entries)
    may_keep = repeatable and settings().memory is None
    if may_keep and (sizes := _packed_weights(launches, {FIRST_INPUT + k for k in weights})):
        return PrepackedList(launches, sizes)
    return _fastest(launches)
