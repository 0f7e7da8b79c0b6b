"""The update rules. Each takes one pass over a parameter, and returns new arrays."""

import abc
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from matlab_compat import FunctionHandle, Struct
from matlab_compat.options import parse_options
from vlnn import kernels
from vlnn.base.backend import Array
from vlnn.base.errors import ArgumentError, DataTypeError, DeviceError, ShapeError
from vlnn.dagnn import arrays
from vlnn.ops.data import as_array, is_empty
from vlnn.ops.options import choice, number
from vlnn.train.layout import Layout, same_size

if TYPE_CHECKING:
    from vlnn.cuda.ops.multi_tensor import MultiTensor

Options = Mapping[str, Any]
Together: TypeAlias = "MultiTensor | None"  # if given, a result is ready only after its `flush`


class Gradient(NamedTuple):
    """The gradient scale * der + decay * weights. The kernels compute it on the fly."""

    der: Array
    scale: float = 1.0
    decay: float = 0.0


def weighted_sum(alpha: float, a: Array, beta: float, b: Array, together: Together = None) -> Array:
    """alpha * a + beta * b, in the memory order of a."""
    layout = Layout(a, together)
    (first, second), result = layout.reals(alpha, beta), layout.empty()
    terms = first, layout.flat(a), second, layout.flat(b)
    layout.run(kernels.elementwise.weighted_sum, layout.size, *terms, result)
    return layout.shaped(result)


def is_fresh(state: Any) -> bool:
    """Whether it is an initial state: MatConvNet starts every solver's as the number 0."""
    return is_empty(state) or (isinstance(state, numbers.Real) and state == 0)


def moved_state(state: Any, device: str) -> Any:
    if isinstance(state, Mapping):
        return Struct({name: moved_state(state[name], device) for name in state})
    if isinstance(state, list | tuple):
        return [moved_state(part, device) for part in state]
    is_elsewhere = arrays.is_array(state) and arrays.on_gpu(state) != (device == "gpu")
    return arrays.moved(state, device) if is_elsewhere else state


class KernelSolver(abc.ABC):
    """A built-in rule, whose state is one array or a struct of them."""

    _defaults: ClassVar[dict[str, float]]
    _fields: ClassVar[tuple[str, ...]] = ()
    _kernel: ClassVar[str]

    def __init__(self) -> None:
        self.name = self.__name__ = type(self).__name__.lower()

    def __repr__(self) -> str:
        return f"vlnn.solver.{self.name}"

    def __call__(
        self,
        w: Array = None,
        state: Any = 0,
        grad: Array = None,
        opts: Options | None = None,
        lr: float = 0.001,
    ) -> Any:
        """The new `(w, state)`, where a state starts as 0; with no arguments, the options."""
        if w is None:
            return self.options({})
        w, grad = as_array(w, "w"), as_array(grad, "grad")
        both = f"{self.name}: w is {arrays.describe(w)}, and grad is {arrays.describe(grad)}"
        if arrays.on_gpu(w) != arrays.on_gpu(grad):
            raise DeviceError(f"{both}. Move one with vlnn.gpuArray or vlnn.gather.")
        if w.dtype != grad.dtype or w.dtype not in (np.float32, np.float64):
            raise DataTypeError(f"{both}; both must be float32, or both float64")
        if not same_size(grad, w) or not self.accepts(state, w):
            raise ShapeError(f"{both}; grad and the state must match w")
        state = moved_state(state, arrays.device_of(w))
        return self.step(w, state, Gradient(grad), self.options(opts or {}), number(lr, "lr"))

    def options(self, given: Options) -> Struct:
        """The default options, overridden by the given ones."""
        options = Struct(self._defaults)
        for name, raw in parse_options(self.name, (), given, options, error=ArgumentError).items():
            options[name] = value = number(raw, f"{self.name}'s {name}", least=0)
            if (name.startswith("beta") and value >= 1) or (name == "rho" and value > 1):
                raise ArgumentError(f"{self.name}'s {name} is a rate of decay; got {value:g}")
        return options

    def accepts(self, state: Any, weights: Array) -> bool:
        """Whether a loaded state fits this solver and these weights."""
        if is_fresh(state):
            return True
        if isinstance(state, Mapping) != bool(self._fields):
            return False
        if not all(field in state for field in self._fields):
            return False
        return all(
            isinstance(part, numbers.Real) or same_size(part, weights)
            for part in self._parts(state)
        )

    def step(
        self,
        weights: Array,
        state: Any,
        gradient: Gradient,
        options: Options,
        rate: float,
        together: Together = None,
    ) -> tuple[Array, Any]:
        """The new weights and state."""
        layout = Layout(weights, together)
        old = tuple(map(layout.flat, (weights, *self._parts(state))))
        new = tuple(layout.empty() for _ in old)
        mix = layout.reals(gradient.scale, gradient.decay)
        constants = layout.reals(*self._constants(options, rate))
        kernel = getattr(kernels.training, self._kernel)
        der = layout.flat(gradient.der)
        layout.run(kernel, layout.size, old, der, mix, constants, new, cost=4 * len(old))
        weights, *parts = map(layout.shaped, new)
        return weights, Struct(zip(self._fields, parts, strict=True)) if self._fields else parts[0]

    def _parts(self, state: Any) -> list[Any]:
        if is_fresh(state):
            return [0] * max(len(self._fields), 1)
        return [state[field] for field in self._fields] or [state]

    @abc.abstractmethod
    def _constants(self, options: Options, rate: float) -> tuple[float, ...]:
        """The kernel's constants, computed on the host in double precision."""


class Sgd(KernelSolver):
    """The default: gradient descent with momentum, or with Nesterov's."""

    _defaults: ClassVar = {"momentum": 0.9, "nesterovUpdate": 0}
    _kernel = "sgd"

    def _constants(self, options: Options, rate: float) -> tuple[float, ...]:
        return rate, options["momentum"], options["nesterovUpdate"]


class Adam(KernelSolver):
    """Adam. Options: `beta1` (0.9), `beta2` (0.999), `eps` (1e-8). State: `m`, `v`, `t`."""

    _defaults: ClassVar = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
    _fields = ("m", "v")
    _kernel = "adam"

    def accepts(self, state: Any, weights: Array) -> bool:
        return super().accepts(state, weights) and (is_fresh(state) or "t" in state)

    def step(
        self,
        weights: Array,
        state: Any,
        gradient: Gradient,
        options: Options,
        rate: float,
        together: Together = None,
    ) -> tuple[Array, Any]:
        count = 1.0 if is_fresh(state) else number(state["t"], "adam's t", least=0) + 1
        rate *= math.sqrt(1 - options["beta2"] ** count) / (1 - options["beta1"] ** count)
        weights, state = super().step(weights, state, gradient, options, rate, together)
        return weights, Struct(state, t=count)

    def _constants(self, options: Options, rate: float) -> tuple[float, ...]:
        beta1, beta2 = options["beta1"], options["beta2"]
        return rate, beta1, 1 - beta1, beta2, 1 - beta2, options["eps"]


class AdaGrad(KernelSolver):
    """AdaGrad. Options: `epsilon` (1e-10), `rho` (1). State: the sum of squared gradients."""

    _defaults: ClassVar = {"epsilon": 1e-10, "rho": 1.0}
    _kernel = "adagrad_rmsprop"

    def _constants(self, options: Options, rate: float) -> tuple[float, ...]:
        return rate, options["rho"], 1, options["epsilon"]


class RmsProp(KernelSolver):
    """RMSProp. Options: `epsilon` (1e-8), `rho` (0.99). State: the mean squared gradient."""

    _defaults: ClassVar = {"epsilon": 1e-8, "rho": 0.99}
    _kernel = "adagrad_rmsprop"

    def _constants(self, options: Options, rate: float) -> tuple[float, ...]:
        return rate, options["rho"], 1 - options["rho"], options["epsilon"]


class AdaDelta(KernelSolver):
    """AdaDelta, which has no rate. Options: `epsilon` (1e-6), `rho` (0.9).

    State: `g_sqr`, `delta_sqr`.
    """

    _defaults: ClassVar = {"epsilon": 1e-6, "rho": 0.9}
    _fields = ("g_sqr", "delta_sqr")
    _kernel = "adadelta"

    def _constants(self, options: Options, rate: float) -> tuple[float, ...]:
        return options["rho"], 1 - options["rho"], options["epsilon"]


class FunctionSolver:
    """A user's `solver(w, state, grad, opts, lr) -> (w, state)`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name = "function " + getattr(function, "__name__", type(function).__name__)

    def options(self, given: Options) -> Struct:
        try:
            inspect.signature(self._function).bind()
        except TypeError:
            return Struct(given)
        return Struct(Struct(self._function() or ()) | dict(given))

    def accepts(self, state: Any, weights: Array) -> bool:
        return True

    def step(
        self,
        weights: Array,
        state: Any,
        gradient: Gradient,
        options: Options,
        rate: float,
        together: Together = None,
    ) -> tuple[Array, Any]:
        whole = weighted_sum(gradient.decay, weights, gradient.scale, gradient.der)
        layout = Layout(weights)
        own = layout.shaped(layout.flat(weights).copy())  # the function may update it in place
        result = self._function(own, state, whole, options, rate)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or arrays.spec_of(result[0]) != arrays.spec_of(weights):
            found = f"w as {arrays.describe(result[0])}" if is_pair else type(result).__name__
            raise ArgumentError(
                f"the solver must return (w, state) with w as it got it, "
                f"{arrays.describe(weights)}; it returned {found}"
            )
        return result[0], result[1]


Solver = KernelSolver | FunctionSolver

sgd, adam, adagrad, adadelta, rmsprop = Sgd(), Adam(), AdaGrad(), AdaDelta(), RmsProp()
SOLVERS = {solver.name: solver for solver in (sgd, adam, adagrad, adadelta, rmsprop)}


def solver_for(given: Any) -> Solver:
    """The rule that a `solver` option means: nothing, a name, a file's handle, or a function."""
    if isinstance(given, FunctionHandle):
        given = given.name
    if is_empty(given):
        return sgd
    if isinstance(given, Solver):
        return given
    if callable(given):
        return FunctionSolver(given)
    name = given.lstrip("@").removeprefix("solver.") if isinstance(given, str) else given
    return SOLVERS[choice(name, "solver", SOLVERS)]
