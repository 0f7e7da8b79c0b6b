"""From derivatives to new parameters: rates, weight decay, moments, and the solver's state."""

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from matlab_compat import Struct, StructArray
from vlnn.base.backend import Array
from vlnn.base.errors import listed, warn
from vlnn.cuda.replay.cache import ReplayCache, layout_key
from vlnn.dagnn import arrays
from vlnn.dagnn.executor.hooks import Update
from vlnn.dagnn.network import DagNN
from vlnn.dagnn.records import Parameter
from vlnn.formats.fields import items_of
from vlnn.ops.options import choice, number
from vlnn.train.solvers import (
    SOLVERS,
    Gradient,
    KernelSolver,
    Solver,
    Together,
    moved_state,
    solver_for,
    weighted_sum,
)

_PARAM_FIELDS = ("name", "trainMethod", "learningRate", "weightDecay", "fanout")
_METHODS = ("gradient", "average", *SOLVERS)
_param_fields = operator.attrgetter(*_PARAM_FIELDS)


def trainable(params: Iterable[Parameter]) -> list[Parameter]:
    """The parameters that have a value and a learning rate. The others need no derivative."""
    chosen = []
    for param in params:
        owner = f"of parameter {param.name!r}"
        rate = number(param.learningRate, f"the learningRate {owner}", least=0)
        if rate and param.value is not None:
            choice(param.trainMethod, f"the trainMethod {owner}", _METHODS)
            number(param.weightDecay, f"the weightDecay {owner}", least=0)
            chosen.append(param)
    return chosen


def _multi_tensor() -> Together:
    from vlnn.cuda.ops.multi_tensor import MultiTensor  # needs the [cuda] extra

    return MultiTensor()


class Optimizer:
    """A solver with its settings, and its state for each parameter by name."""

    def __init__(self, solver: Solver, options: Struct, weight_decay: float) -> None:
        self.solver = solver
        self.options = options
        self.weight_decay = weight_decay
        self.learning_rate = 0.0
        self.value_limit = self.norm_limit = math.inf  # of the gradient per image
        self.states: dict[str, Any] = {}
        self._replays = ReplayCache(4)

    def _solver_of(self, param: Parameter) -> tuple[Solver, Struct]:
        """A `trainMethod` may name another solver, which then has its default options."""
        own = SOLVERS.get(param.trainMethod.lower(), self.solver)
        return (own, self.options) if own is self.solver else (own, own.options({}))

    def name(self, params: Iterable[Parameter]) -> str:
        """The solvers in use. A state is valid only for as long as this stays the same."""
        solvers = ((param.name, self._solver_of(param)[0]) for param in params)
        others = [f"{own.name} for {name}" for name, own in solvers if own is not self.solver]
        return ", ".join([self.solver.name, *others])

    def propose(
        self, params: Iterable[Parameter], layers: Mapping[str, str], divisor: int
    ) -> tuple[list[Update], dict[str, Any]]:
        """Compute the next values and states without assigning them."""
        chosen = [param for param in params if param.der is not None]
        updates, states = [], {}
        for param, (after, state) in zip(chosen, self._steps(chosen, divisor), strict=True):
            updates.append(Update(layers[param.name], param.name, param.der, param.value, after))
            states[param.name] = state
        return updates, states

    def _steps(self, params: list[Parameter], divisor: int) -> list[tuple[Array, Any]]:
        """On the GPU, the updates of a built-in solver whose state is one array are replayed."""

        on_gpu = bool(params) and arrays.on_gpu(params[0].value)

        def compute() -> list[tuple[Array, Any]]:
            ders, together = self._clipped(params, divisor), _multi_tensor() if on_gpu else None
            steps = [self._step(p, ders.get(p.name, p.der), divisor, together) for p in params]
            if together is not None:
                together.flush()
            return steps

        if not (on_gpu and isinstance(self.solver, KernelSolver)):
            return compute()
        constants = self.solver.name, divisor, self.learning_rate, self.weight_decay
        limits = self.value_limit, self.norm_limit
        operands: list[Any] = [constants, limits, list(self.options.values())]
        for p in params:
            operands += p.value, p.der, self.states.get(p.name, 0), *_param_fields(p)[1:]
        inputs: list[Array] = []
        key = layout_key(operands, inputs)
        return self._replays.run(key, inputs, compute)

    def _clipped(self, params: list[Parameter], divisor: int) -> dict[str, Array]:
        """The derivatives after clipping by value, and then by their joint norm. Nothing waits."""
        if self.value_limit == self.norm_limit == math.inf:
            return {}
        ders = {param.name: param.der for param in params if param.trainMethod.lower() != "average"}
        if (limit := self.value_limit * divisor) < math.inf:
            ders = {name: der.clip(-limit, limit) for name, der in ders.items()}
        if (limit := self.norm_limit * divisor) < math.inf and ders:
            # In float64, since the squares of an exploding gradient overflow float32.
            squares = sum(np.square(der, dtype=np.float64).sum() for der in ders.values())
            with np.errstate(invalid="ignore"):  # an infinity gives NaN, which the trainer reports
                scale = limit / np.maximum(np.sqrt(squares), limit)
                ders = {name: der * scale.astype(der.dtype) for name, der in ders.items()}
        return ders

    def _step(
        self, param: Parameter, der: Array, divisor: int, together: Together
    ) -> tuple[Array, Any]:
        state = self.states.get(param.name, 0)
        rate = number(param.learningRate, "learningRate")
        if param.trainMethod.lower() == "average":
            share = rate / divisor / param.fanout
            return weighted_sum(1 - rate, param.value, share, der, together), state
        rate *= self.learning_rate
        decay = self.weight_decay * number(param.weightDecay, "weightDecay")
        if not rate and not decay:
            return param.value, state
        gradient, (solver, options) = Gradient(der, 1 / divisor, decay), self._solver_of(param)
        value, state = solver.step(param.value, state, gradient, options, rate, together)
        return value if rate else param.value, state

    def move(self, device: str) -> None:
        self.states = {name: moved_state(state, device) for name, state in self.states.items()}

    def drop_mismatched_states(self, params: Iterable[Parameter]) -> None:
        """Drop the states that another solver left, or that do not fit the weights."""
        mismatched = [
            param.name
            for param in params
            if not self._solver_of(param)[0].accepts(self.states.get(param.name, 0), param.value)
        ]
        if mismatched:
            warn(
                f"the solver's state for {listed(map(repr, mismatched), 8)} does not suit "
                f"{self.solver.name}, so it starts from zero"
            )
        for name in mismatched:
            del self.states[name]

    def describe(self, params: Iterable[Parameter], divisor: int) -> Struct:
        """The solver's settings and states as plain data, from which `replay_updates` works."""
        entries = (
            Struct(
                zip(_PARAM_FIELDS, _param_fields(param), strict=True),
                state=self.states.get(param.name, 0),
            )
            for param in params
        )
        return Struct(
            name=self.solver.name,
            options=self.options,
            learningRate=self.learning_rate,
            weightDecay=self.weight_decay,
            gradientClipping=self.value_limit,
            maxGradientNorm=self.norm_limit,
            divisor=divisor,
            params=StructArray(entries, fields=(*_PARAM_FIELDS, "state")),
        )


def replay_updates(described: Mapping[str, Any], net: DagNN) -> list[Update]:
    """A batch's updates, from its `Batch.solver` and a network that holds its derivatives.

    The description may have been through a file. The network is left as it is.
    """
    solver = solver_for(described["name"])
    optimizer = Optimizer(solver, solver.options(described["options"]), described["weightDecay"])
    optimizer.learning_rate = described["learningRate"]
    optimizer.value_limit = described.get("gradientClipping", math.inf)
    optimizer.norm_limit = described.get("maxGradientNorm", math.inf)
    params = []
    for entry in items_of(described["params"]):
        held = net.params[entry["name"]]
        params.append(param := Parameter(held.name))
        param.value, param.der = held.value, held.der
        for field in _PARAM_FIELDS:
            param[field] = entry[field]
        device = arrays.device_of(param.value)
        optimizer.states[param.name] = moved_state(entry["state"], device)
    return optimizer.propose(params, first_users(net), described["divisor"])[0]


def first_users(net: DagNN) -> dict[str, str]:
    """For each parameter, the first layer that has it."""
    return {name: layer.name for layer in reversed(net.layers) for name in layer.params}
