"""Records a `LaunchList` while a computation runs once."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from vlnn.base.site import current
from vlnn.cuda.drivers.protocol import KernelNode
from vlnn.cuda.replay.launch_list import (
    FIRST_INPUT,
    Addresses,
    Builder,
    EagerCall,
    Entry,
    LaunchList,
    Owners,
    RecordedLaunch,
    arrays_in,
)
from vlnn.cuda.runtime.device import gpu
from vlnn.cuda.runtime.faults import LaunchRecord
from vlnn.cuda.runtime.launch import listener, listening
from vlnn.cuda.runtime.memory import Buffer
from vlnn.cuda.view import DeviceView

_T = TypeVar("_T")


class _Recorder:
    """Holds buffers weakly, so that the computation frees them as it always does."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._first_buffer = gpu().pool.count
        numbered = list(enumerate(inputs, FIRST_INPUT))
        self._on_host = {id(x): k for k, x in numbered if not isinstance(x, DeviceView)}
        self._regions: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary(
            (x._owner, k) for k, x in numbered if isinstance(x, DeviceView)
        )
        self._origins = [0] * FIRST_INPUT + [getattr(x, "_address", 0) for x in inputs]
        self._entries: list[Entry] = []
        self._allocations: list[tuple[int, int]] = []  # for the next entry
        self._last_use: dict[int, int] = {}
        self._effects = current.effects
        self._site = current.site  # the caller's, which is another in a replay
        # If two inputs share a buffer, an address does not show which of them a launch uses.
        self._repeatable = len(self._regions) + len(self._on_host) == len(inputs)

    def launched(self, node: KernelNode, record: LaunchRecord, arrays: list[DeviceView]) -> None:
        places = {x._address: self._place(x) for x in arrays if x._owner is not None}
        relocations = [(k, *places[v]) for k, v in enumerate(node.values) if v in places]
        self._enter(RecordedLaunch(record, node, relocations))

    def call(self, function: Callable[..., _T], arguments: tuple[Any, ...]) -> _T:
        builder, effects = self._builder(arguments), current.effects
        inputs_used = [self._place(x)[0] for x in arrays_in(arguments) if isinstance(x, DeviceView)]
        buffers = gpu().pool.count
        with listening(None):
            results = function(*arguments)
        self._effects += current.effects - effects
        outputs = []
        for position, array in enumerate(arrays_in(results)):
            if not isinstance(array, DeviceView):
                self._repeatable = False
            elif array._owner not in self._regions:
                region = self._add_region(array._owner, array._address)
                outputs.append((position, region, array.nbytes))
        self._enter(EagerCall(function, builder, inputs_used, outputs, gpu().pool.count > buffers))
        return results

    def finish(self, results: Any) -> LaunchList | None:
        builder, end = self._builder(results), len(self._entries)
        allocated = {region for entry in self._entries for region, _ in entry.allocations}
        kept = {region for region, use in self._last_use.items() if use == end}
        held_elsewhere = allocated.intersection(self._regions.values()) - kept
        unwritten = self._allocations  # results that no launch has touched
        if not self._repeatable or self._effects != current.effects or held_elsewhere or unwritten:
            return None
        frees: defaultdict[int, list[int]] = defaultdict(list)
        for region, use in self._last_use.items():
            frees[use].append(region)
        entries = [one._replace(frees=tuple(frees[k])) for k, one in enumerate(self._entries)]
        return LaunchList(entries, len(self._origins), builder)

    def _enter(self, work: RecordedLaunch | EagerCall) -> None:
        site = None if current.site is self._site else current.site
        self._entries.append(Entry(work, current.op, site, tuple(self._allocations)))
        self._allocations = []

    def _add_region(self, owner: Any, origin: int) -> int:
        self._regions[owner] = region = len(self._origins)
        self._origins.append(origin)
        self._last_use[region] = len(self._entries)
        return region

    def _place(self, array: DeviceView) -> tuple[int, int]:
        """The array's region and its offset there. The next entry is taken to use the region."""
        owner = array._owner
        if owner not in self._regions:
            if type(owner) is not Buffer or owner.number <= self._first_buffer:
                self._repeatable = False  # it was neither given nor made here
                return 0, 0
            self._allocations.append((self._add_region(owner, owner.address), owner.size))
        region = self._regions[owner]
        self._last_use[region] = len(self._entries)
        return region, array._address - self._origins[region]

    def _builder(self, value: Any) -> Builder:
        kind = type(value)
        if kind is list or (kind is tuple and arrays_in(value)):
            parts = {k: self._builder(item) for k, item in enumerate(value) if _varies(item)}
            constants = [None if k in parts else item for k, item in enumerate(value)]
            return functools.partial(_sequence, kind, constants, list(parts.items()))
        if isinstance(value, DeviceView):
            form = value.dtype, value.shape, value.strides, value._contiguous
            return functools.partial(_view, kind, *self._place(value), form)
        if (region := self._on_host.get(id(value))) is not None:
            return lambda owners, _: owners[region]
        if isinstance(value, np.ndarray):
            self._repeatable &= not value.ndim  # more than a number was computed on the host
            number = value.copy()
            return lambda *_: number.copy()
        return lambda *_: value


def _varies(value: Any) -> bool:
    return type(value) is list or bool(arrays_in(value))


def _sequence(
    kind: type,
    constants: list[Any],
    parts: list[tuple[int, Builder]],
    owners: Owners,
    addresses: Addresses,
) -> Any:
    items = constants.copy()
    for position, build in parts:
        items[position] = build(owners, addresses)
    return items if kind is list else tuple(items)


def _view(
    kind: type[DeviceView],
    region: int,
    offset: int,
    form: tuple[Any, ...],
    owners: Owners,
    addresses: Addresses,
) -> DeviceView:
    view = object.__new__(kind)
    view._owner, view._address = owners[region], addresses[region] + offset
    view.dtype, view.shape, view.strides, view._contiguous = form
    return view


def record_launches(
    compute: Callable[[], _T], inputs: Sequence[Any]
) -> tuple[_T, LaunchList | None]:
    """What `compute` returns, and its launch list; None if it did more than allocate and launch.

    `compute` may read only `inputs`, and those on the host only through `call_eagerly`. It must
    return, in lists and tuples, every new array that it leaves alive. Anything else that it returns
    is taken to be a constant.
    """
    recorder = _Recorder(inputs)
    with listening(recorder):
        results = compute()
    return results, recorder.finish(results)


def call_eagerly(function: Callable[..., _T], *arguments: Any) -> _T:
    """Call a function that every replay must call too, since it has state or reads the host.

    Its results must be laid out in the same way each time.
    """
    recorder = listener()
    return (
        recorder.call(function, arguments)
        if isinstance(recorder, _Recorder)
        else function(*arguments)
    )
