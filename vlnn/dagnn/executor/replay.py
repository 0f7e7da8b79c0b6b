"""Replays an evaluation on the GPU: builds its cache key, and stores the replayed results."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from vlnn.cuda.array import gpuArray
from vlnn.cuda.replay.cache import ReplayCache, layout_key
from vlnn.cuda.replay.launch_list import LaunchList
from vlnn.cuda.replay.prepacking import for_prediction
from vlnn.cuda.replay.schedule import Schedule
from vlnn.dagnn.executor.purity import PureLayers

if TYPE_CHECKING:
    from vlnn.dagnn.executor.evaluator import Evaluation
    from vlnn.dagnn.executor.plan import Plan
    from vlnn.dagnn.records import Variable

MOST_LAUNCH_LISTS = 16


def _for_prediction(plan: Plan, inputs: list[Any], launches: LaunchList) -> Any:
    exposed = {param for node in plan.nodes if not node.stock for param in node.params}
    weights = {id(param.raw_value) for param in plan.params if param not in exposed}
    return for_prediction(launches, [k for k, array in enumerate(inputs) if id(array) in weights])


class PlanReplay:
    """The recorded launch lists of one plan."""

    def __init__(self, plan: Plan) -> None:
        self._replays = ReplayCache(MOST_LAUNCH_LISTS)
        self._possible = not plan.request.watched and not any(node.foreign for node in plan.nodes)
        self.purity = PureLayers([node for node in plan.nodes if node.pure and not node.stock])
        self._is_stock = all(node.stock for node in plan.nodes)
        self._data = {var for node in plan.nodes for var in node.data}
        written = [var for node in plan.nodes for var in node.outputs]
        self._results_in: list[tuple[Any, str]] = [(var, "raw_value") for var in written]
        if plan.request.seeded:
            reached = dict.fromkeys((*plan.request.given, *plan.request.assigned, *written))
            self._results_in += [(var, "raw_der") for var in reached]
            self._results_in += [(param, "der") for param in plan.params]
        if not plan.request.testing:
            self._results_in += [(node.block, "moments") for node in plan.bnorms]

    def run(
        self,
        evaluation: Evaluation,
        plan: Plan,
        seeds: Mapping[Variable, Any],
        passes: Callable[[], None],
    ) -> bool:
        """Call `passes` or replay it. Returns False, having done neither, if it has no key."""
        inputs: list[Any] = []
        if not self._possible or (key := self._key(plan, seeds, inputs)) is None:
            return False
        observer, replayed = evaluation.observer, True

        def compute() -> list[Any]:
            nonlocal replayed
            replayed = False
            passes()
            return [
                observer and observer.summary(),
                *[getattr(*place) for place in self._results_in],
            ]

        replays, replay = self._replays, None
        if observer is not None:
            replays = observer.speculation.replays
            replay = partial(observer.speculation.replay, evaluation, self._is_stock)
        optimise: Callable[[LaunchList], Any] = Schedule
        if plan.request.testing and not seeds and observer is None:
            optimise = partial(_for_prediction, plan, inputs)
        summary, *results = replays.run(
            (plan if observer else None, evaluation._rank, evaluation._stored_moments, key),
            inputs,
            compute,
            evaluation.iteration,
            optimise,
            replay,
        )
        if replayed:
            for (holder, name), result in zip(self._results_in, results, strict=True):
                setattr(holder, name, result)
            if observer is not None:
                observer.resume(summary)
        return True

    def _key(self, plan: Plan, seeds: Mapping[Variable, Any], inputs: list[Any]) -> Any:
        """The cache key, or None. The arrays read, host labels too, are added to `inputs`."""
        values: list[Any] = []
        for var in (*plan.request.given, *plan.request.assigned):
            value = var.raw_value
            if type(value) is np.ndarray and var not in self._data:
                inputs.append(value)
                value = value.shape, value.dtype.str
            values.append(value)
        for seed in seeds.values():
            if type(seed) is np.ndarray and (seed.size > 1 or seed.dtype == object):
                return None  # for a result of a custom layer that is a cell array or on the host
            values.append(seed if type(seed) is gpuArray else np.asarray(seed).item())
        weights = [param.raw_value for param in plan.params]
        ders = [param.der for param in plan.params if seeds]
        key = layout_key((values, weights, ders), inputs)
        attributes = key and self.purity.key(inputs)
        return None if attributes is None else (key, attributes)
