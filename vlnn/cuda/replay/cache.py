"""Finds the computations that keep recurring, and replays their launches.

Python spends 20 to 50 us on a launch, and the driver only 4.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from vlnn.base.settings import settings
from vlnn.cuda.array import gpuArray
from vlnn.cuda.forcing import forced_method
from vlnn.cuda.replay.launch_list import LaunchList
from vlnn.cuda.replay.prepacking import PrepackedList
from vlnn.cuda.replay.recorder import record_launches
from vlnn.cuda.replay.schedule import Schedule
from vlnn.cuda.runtime.device import gpu
from vlnn.cuda.runtime.launch import may_replay
from vlnn.cuda.runtime.memory import drop_derived

_RECORDED_RUN = 3  # by then everything is compiled, and a fourth run is likely
_CONSTANTS = {type(None), bool, int, float, str, np.float32, np.float64, np.int64}


def layout_key(values: Iterable[Any], arrays: list[Any]) -> tuple[Any, ...] | None:
    """A cache key of the constants and array layouts in `values`; None if they hold anything else.

    The GPU arrays are appended to `arrays`.
    """
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is gpuArray:
            arrays.append(value)
            key.append((value.shape, value.strides, value.dtype, value._address % 16))
        elif kind in _CONSTANTS:
            key.append(value)
        elif (kind is list or kind is tuple) and (inner := layout_key(value, arrays)) is not None:
            key.append(inner)
        else:
            return None
    return tuple(key)


def replay_context() -> Hashable:
    """What a launch list depends on beside its own key; None where nothing may be replayed."""
    now = settings()
    return (now, forced_method(), gpu().token) if now.checks == "launch" and may_replay() else None


def _first_pass(compute: Callable[[], Any]) -> Any:
    """A network's first pass may need a dozen new kernels."""
    with gpu().driver.compiling_together():
        return compute()


class ReplayCache:
    """Maps a key to a count of calls, then to a launch list, or to None if recording failed.

    It is emptied when it reaches `most` keys.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._known: dict[Hashable, Any] = {}

    def run(
        self,
        key: Hashable,
        inputs: Sequence[Any],
        compute: Callable[[], Any],
        iteration: int | None = None,
        optimise: Callable[[LaunchList], Any] = Schedule,
        replay: Callable[[Any, Sequence[Any]], Any] | None = None,
    ) -> Any:
        """Return what `compute` returns, from a replay where there is one.

        key: all that `compute` depends on, apart from the settings. None turns replay off.
        inputs: the arrays that it reads. `record_launches` has the rules that it must keep.
        iteration: to name in errors, beside the layers that were recorded.
        optimise: turns the recorded list into what is replayed.
        replay: called with the launch list and the inputs, in place of its `run`.
        """
        if key is None or (context := replay_context()) is None:
            return compute()
        key = key, context
        known = self._known.get(key, 0)
        if known is None:
            return compute()
        if type(known) is not int:
            try:
                return replay(known, inputs) if replay else known.run(inputs, iteration)
            finally:
                if type(known) is not PrepackedList:
                    drop_derived(inputs)
        if not known and len(self._known) >= self._most:
            self._known.clear()
        if known + 1 < _RECORDED_RUN:
            self._known[key] = known + 1
            return compute() if known or iteration is None else gpu().checked(_first_pass, compute)
        results, launches = record_launches(compute, inputs)
        self._known[key] = launches and optimise(launches)
        return results
