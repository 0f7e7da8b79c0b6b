"""Speculative launches, for evaluations that begin with the GPU idle, as a debugger's all do.

Checking a large network and finding its launch list takes the host up to a millisecond. So the
head of the last evaluation's list is launched first. It only writes buffers of its own, which are
dropped if the checks lead to another list or to other inputs.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from vlnn.base.errors import OutOfMemoryError
from vlnn.base.site import current
from vlnn.cuda.replay.cache import ReplayCache, layout_key, replay_context
from vlnn.cuda.replay.launch_list import FIRST_INPUT, input_regions
from vlnn.cuda.replay.schedule import Group, Schedule, run_groups
from vlnn.dagnn.executor.replay import MOST_LAUNCH_LISTS

if TYPE_CHECKING:
    from vlnn.dagnn.executor.evaluator import Evaluation
    from vlnn.dagnn.records import Parameter

_MOST_GROUPS = 4  # their 60 launches outlast the checks, and waste little if the guess is wrong


class _Head(NamedTuple):
    """The first launches of a list, and the inputs that they read."""

    regions: int
    groups: list[Group]
    sources: dict[int, str | Parameter]  # by position among the inputs; a `str` names a variable
    key: Any


def _key(arrays: list[Any]) -> Any:
    return layout_key(arrays, []), replay_context()


def _head_of(schedule: Schedule, inputs: Sequence[Any], evaluation: Evaluation) -> _Head | None:
    net, first = evaluation.net, schedule.groups[:_MOST_GROUPS]
    groups = list(itertools.takewhile(lambda group: group.records, first))
    holders: dict[int, Any] = {id(param.raw_value): param for param in net.params}
    holders |= {id(value): name for name, value in evaluation.inputs.items()}
    used = {region - FIRST_INPUT for group in groups for region in group.regions}
    sources: Any = {k: holders.get(id(one)) for k, one in enumerate(inputs) if k in used}
    if not groups or None in sources.values():
        return None
    return _Head(schedule.regions, groups, sources, _key([inputs[k] for k in sources]))


class _Started(NamedTuple):
    head: _Head
    inputs: dict[int, Any]
    owners: list[Any]
    addresses: list[int]


class Speculation:
    """An observer's launch lists. The one that ran twice in a row is taken to be the next."""

    def __init__(self) -> None:
        self.replays = ReplayCache(MOST_LAUNCH_LISTS)
        self._latest: Schedule | None = None
        self._head: _Head | None = None  # of the latest
        self._started: _Started | None = None

    def start(self, evaluation: Evaluation) -> None:
        """Must be followed by `replay` or `discard`."""
        if (head := self._head) is None:
            return
        inputs: dict[int, Any] = {
            k: evaluation.inputs.get(source) if isinstance(source, str) else source.raw_value
            for k, source in head.sources.items()
        }
        if _key(list(inputs.values())) == head.key:
            listed = [inputs.get(k) for k in range(max(inputs, default=-1) + 1)]
            owners, addresses = input_regions(listed, head.regions)
            with contextlib.suppress(OutOfMemoryError):  # the last results are not yet freed
                run_groups(head.groups, owners, addresses, evaluation.iteration)
                self._started = _Started(head, inputs, owners, addresses)
            current.site = None

    def discard(self) -> None:
        self._started = None

    def replay(
        self, evaluation: Evaluation, is_stock: bool, schedule: Schedule, inputs: Sequence[Any]
    ) -> Any:
        """`schedule.run`, less what `start` has already launched.

        is_stock: whether all the layers are. A custom one might write into its inputs.
        """
        owners, addresses = input_regions(inputs, schedule.regions)
        recurs = schedule is self._latest
        done = self._take_over(inputs, owners, addresses) if recurs else 0
        self.discard()
        run_groups(schedule.groups[done:], owners, addresses, evaluation.iteration)
        if not done:
            self._head = _head_of(schedule, inputs, evaluation) if recurs and is_stock else None
        self._latest = schedule
        return schedule.results(owners, addresses)

    def _take_over(self, inputs: Sequence[Any], owners: list[Any], addresses: list[int]) -> int:
        """Adopt the head's buffers if it read these inputs. Gives the number of groups done."""
        started, own = self._started, slice(FIRST_INPUT + len(inputs), None)
        if started is None or any(inputs[k] is not one for k, one in started.inputs.items()):
            return 0
        owners[own], addresses[own] = started.owners[own], started.addresses[own]
        return len(started.head.groups)
