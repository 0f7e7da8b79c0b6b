"""Runs a plan and calls the hooks. A *seed* is an entry of `derOutputs`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from vlnn.base.backend import Array
from vlnn.base.errors import (
    ArgumentError,
    DataTypeError,
    DeviceError,
    Error,
    GraphError,
    UnknownNameError,
    suggest,
)
from vlnn.base.site import Site, current
from vlnn.cuda.replay.recorder import call_eagerly
from vlnn.cuda.runtime.device import synchronize
from vlnn.cuda.runtime.launch import foreign_code
from vlnn.cuda.runtime.redzones import check_written_results
from vlnn.dagnn import arrays
from vlnn.dagnn.blocks import Loss
from vlnn.dagnn.executor import checks
from vlnn.dagnn.executor.hooks import Hook, Observer, hook_state
from vlnn.dagnn.executor.plan import Backward, Forward, Node, Plan, Request, plan_for
from vlnn.dagnn.layer import Derivatives
from vlnn.dagnn.records import Parameter, Variable, forget_derivatives
from vlnn.dagnn.step import Step
from vlnn.dagnn.traits import trait
from vlnn.ops.options import numbers

if TYPE_CHECKING:
    from vlnn.dagnn.network import DagNN


@dataclass(eq=False, repr=False)
class Evaluation:
    """One forward pass, and a backward pass if there are `derOutputs`.

    Hooks may read `net`, `inputs`, `derOutputs`, `outputs`, `wrt`, `mode`, `iteration` and `step`.
    `mode` is "normal" or "test"; `chosen_mode` is the same, or None if the caller chose none.
    For a SimpleNN, `source` is the user's struct and `net` the DagNN that stands for it, which
    holds its weights only until the evaluation is over.
    """

    net: DagNN
    inputs: Mapping[str, Array]
    derOutputs: Mapping[str, Array]
    outputs: list[str] | None = None
    wrt: list[str] | None = None

    def __post_init__(self) -> None:
        net = self.net
        self.source: Any = net
        self.chosen_mode = net._mode
        self.mode = net.mode or implied_mode(self.derOutputs)
        self.iteration = 0
        self.step: Step | None = None
        self.rank: int | None = None  # of the results; by default the highest among the inputs
        self.forward_values: Mapping[str, Array] | None = None  # given to skip the forward pass
        self.synchronizes = False  # wait for the GPU after each layer, for true times
        self.observer: Observer | None = None  # a hook may set it in `begin`, if it is the only one
        self._hooks: list[Hook] = []
        self._watched = False
        self._token: object = None  # `net` holds it until the next evaluation or reset
        self.layer_order: list[int] = []  # of the layers, without fusion
        self._rank = 0
        self._on_gpu = False
        self._earlier_ders: dict[Parameter, Array] = {}  # restored if an accumulating pass fails
        # A trainer redoes a failed batch from its start.
        self._under_trainer = net._implied_mode is not None
        self._stored_moments: tuple[bool, ...] = ()  # whether each batch normalisation uses them

    def finish(self) -> None:
        """Run the whole evaluation."""
        for _ in self.run(stepping=False):
            pass

    def run(self, stepping: bool) -> Iterator[Step]:
        """Evaluate; if `stepping`, pause after each pass through a layer."""
        self.iteration, self._hooks = hook_state(self.source).begin()
        self._watched = stepping or bool(self._hooks)
        net = self.net
        outer, current.site = current.site, None
        outer_mode, net._implied_mode = net._implied_mode, self.mode
        begun: list[Hook] = []
        try:
            for hook in self._hooks:
                hook.begin(self)
                begun.append(hook)
            if stepping or len(self._hooks) > 1:
                self.observer = None
            for _ in self._passes():
                if stepping and self.step is not None:
                    current.site, net._implied_mode = outer, outer_mode
                    try:
                        yield self.step
                    finally:
                        outer, current.site = current.site, None
                        outer_mode, net._implied_mode = net._implied_mode, self.mode
                    if net._evaluation is not self._token:
                        raise GraphError("the network was evaluated or reset between two steps")
                self.step = None
            current.site = None
            while begun:
                begun.pop(0).end(self)
        except GeneratorExit:
            for hook in begun:
                hook.end(self)
            raise
        except BaseException as error:
            self._end_speculation()
            self._fail(error, begun)
            raise
        finally:
            self.step = None
            current.site, net._implied_mode = outer, outer_mode

    def _passes(self) -> Iterator[None]:
        """Run or replay the plan. Unless it is replayed, this yields after each pass."""
        if self.observer is not None:
            self.observer.speculation.start(self)
        plan, seeds = self._prepare()
        if plan.request.testing and not (seeds or self._on_gpu or self._watched):
            for segment in plan.segments:
                segment.run((self._rank, self._stored_moments), self._forward_and_free)
            return
        passes = self._planned_passes(plan, seeds)

        def all_at_once() -> None:
            for _ in passes:
                self.step = None

        replayable = self._on_gpu and not self.synchronizes and self.forward_values is None
        if not (replayable and plan.replay.run(self, plan, seeds, all_at_once)):
            yield from passes

    def _planned_passes(self, plan: Plan, seeds: dict[Variable, Array]) -> Iterator[None]:
        self._end_speculation()
        for forward in plan.forward if self.forward_values is None else ():
            self._forward(forward)
            yield
            _free_values(forward.frees)
        self.step = current.site = None
        for var, seed in seeds.items():
            var.raw_der = _seed(plan, var, seed)
        for backward in plan.backward:
            started = perf_counter()
            self._backward(backward)
            if self.synchronizes:
                synchronize()
            backward.node.layer.backwardTime = perf_counter() - started
            yield
            _free_values(backward.frees)
            for var in backward.frees_ders:
                var.raw_der = arrays.freed(var.raw_der)

    def _end_speculation(self) -> None:
        if self.observer is not None:
            self.observer.speculation.discard()

    def _prepare(self) -> tuple[Plan, dict[Variable, Array]]:
        """Plan and check the evaluation. The last results are dropped only once that succeeds."""
        net = self.net
        structure = net.structure()
        self.layer_order = structure.order
        given = {net.vars[name]: value for name, value in self.inputs.items()}
        seeds = {net.vars[name]: der for name, der in self.derOutputs.items()}
        assigned = {var: var.raw_value for var in net.vars if var.is_assigned and var not in given}
        request = request_for(net, given, seeds, self.outputs, self.wrt)
        observed = self.observer is not None
        request = request._replace(
            assigned=tuple(assigned), watched=self._watched and not observed, observed=observed
        )
        plan = plan_for(net, structure, request)
        self._purity, values = plan.replay.purity, given | assigned
        checks.check_ahead(plan, values, seeds)
        self._stored_moments = checks.stored_moments(plan, self.iteration, net._mode == "test")

        net._evaluation = self._token = object()
        for var in net.vars:
            var.raw_value = var.raw_der = None
        for var, value in values.items():
            var.raw_value = value
            var.is_assigned = var in assigned and not var.fanin
        for name, value in (self.forward_values or {}).items():
            net.vars[name].raw_value = value
        for dropout in plan.dropouts if self.forward_values is None else ():
            dropout._drop_mask()
        for param in plan.params:
            if param._misordered:
                param._reorder()
        if seeds and not net.accumulateParamDers:
            forget_derivatives(net.params)
        elif seeds and not self._under_trainer:
            self._earlier_ders = {param: param.der for param in plan.params}
        ranks = [getattr(value, "ndim", 0) for value in values.values()]
        self._rank = max(ranks, default=4) if self.rank is None else self.rank
        self._on_gpu = net.device == "gpu" or any(map(arrays.on_gpu, values.values()))
        return plan, seeds

    # Forward

    def _forward(self, task: Forward) -> None:
        started = perf_counter()
        if task.fused is None or not self._forward_fused(task):
            for node in task.nodes:
                self._forward_layer(node)
        if self.synchronizes:
            synchronize()
        task.nodes[0].layer.forwardTime = perf_counter() - started

    def _forward_and_free(self, task: Forward) -> None:
        self._forward(task)
        _free_values(task.frees)

    def _forward_fused(self, task: Forward) -> bool:
        """False if the layers must run one by one instead, as to find which one fails."""
        assert task.fused is not None
        try:
            result = task.fused.forward(self.iteration, self.observer)
        except (ArgumentError, DataTypeError, DeviceError) as error:
            if error.is_located:  # an asynchronous GPU error, which belongs to an earlier layer
                raise
            return False
        if result is None:
            return False
        result = arrays.at_rank(check_written_results(result), self._rank)
        hidden = arrays.freed(result)
        for node in task.nodes:
            node.outputs[0].raw_value = hidden
            node.layer.forwardTime = 0.0
        task.nodes[-1].outputs[0].raw_value = result
        return True

    def _forward_layer(self, node: Node) -> None:
        inputs = [var.raw_value for var in node.inputs]
        for value in inputs:
            # A custom layer gave an empty output.
            if value is None and not node.block._can_run([x is not None for x in inputs]):
                return
        params = [param.raw_value for param in node.params]
        current.site = site = Site(self.iteration, node.layer.name, "forward")
        step = None
        if self._watched:
            self.step = step = Step(node, site, list(inputs), list(params))
            for hook in self._hooks:
                hook.before_forward(step)
        if not node.stock:
            with self._user_code(node):
                outputs = node.block.forward(list(inputs), params)
            outputs = checks.checked_outputs(node, inputs, outputs)
        elif self._needs_eager_call(node, inputs):
            outputs = call_eagerly(node.block.forward, inputs, params)
        else:
            outputs = node.block.forward(inputs, params)
        for var, value in zip(node.outputs, check_written_results(outputs), strict=True):
            var.raw_value = None if value is None else arrays.at_rank(value, self._rank)
        if step is not None:
            step.outputs = [var.raw_value for var in node.outputs]
            for hook in self._hooks:
                hook.after_forward(step)

    # Backward

    def _backward(self, task: Backward) -> None:
        node = task.node
        ders = [var.raw_der for var in node.outputs]
        if all(der is None for der in ders):  # a custom layer returned no derivative
            return
        current.site = site = Site(self.iteration, node.layer.name, "backward")
        inputs = [var.raw_value for var in node.inputs]
        step = Step(node, site, inputs, [param.raw_value for param in node.params])
        step.outputs = [var.raw_value for var in node.outputs]
        step.wanted, step.bias = task.wanted, task.bias
        step.derOutputs = [
            arrays.filled_like(value, 0) if der is None and value is not None else der
            for der, value in zip(ders, step.outputs, strict=True)
        ]
        if task.adds:
            step.addend, node.inputs[0].raw_der = node.inputs[0].raw_der, None
        if self._watched:
            self.step = step
            for hook in self._hooks:
                hook.before_backward(step)
        self._differentiate(node, step)
        for hook in self._hooks:
            hook.after_backward(step)
        for var, der in zip(node.inputs, step.derInputs, strict=True):
            var.raw_der = arrays.accumulated(var.raw_der, der)
        for param, der in zip(node.params, step.derParams, strict=True):
            param.der = arrays.accumulated(param.der, der)

    def _differentiate(self, node: Node, step: Step) -> None:
        """Run the block's backward pass, and put the wanted derivatives in `step`."""
        block = node.block
        if not node.stock:
            with self._user_code(node):
                if trait(block, "needs_outputs"):
                    returned = block._backward(step)
                else:
                    returned = block.backward(list(step.inputs), list(step.params), step.derOutputs)
            input_ders, param_ders = checks.checked_derivatives(node, step, returned)
        elif self._needs_eager_call(node, step.inputs):
            held = step.inputs, step.params, step.outputs, step.derOutputs
            input_ders, param_ders = call_eagerly(_eager_backward, node, step.wanted, *held)
        else:
            input_ders, param_ders = block._backward(step)
        ders = [
            arrays.shaped_like(owner, der) if wanted else None
            for der, owner, wanted in zip(
                (*input_ders, *param_ders), (*step.inputs, *step.params), step.wanted, strict=True
            )
        ]
        check_written_results(ders)
        step.derInputs, step.derParams = ders[: len(step.inputs)], ders[len(step.inputs) :]

    def _needs_eager_call(self, node: Node, inputs: list[Array]) -> bool:
        """Whether a replay must call this stock block, since it has state or reads the host."""
        return self._on_gpu and (not node.pure or not all(map(arrays.on_gpu, inputs)))

    # Failure

    def _user_code(self, node: Node) -> contextlib.AbstractContextManager[Any]:
        if not self._on_gpu:
            return contextlib.nullcontext()
        return self._purity.verifying(node) if node.pure else foreign_code()

    def _fail(self, error: BaseException, hooks: list[Hook]) -> None:
        site = current.site
        if isinstance(error, Error):
            error.locate(site)
            error.iteration = error.iteration or self.iteration
        elif isinstance(error, Exception) and site is not None:
            error.add_note(f"vlnn was evaluating {site}.")
        try:
            for hook in hooks:
                hook.failure(self, error)
        finally:
            if self._token is not None and self.net._evaluation is self._token:
                self._drop_partial_results()

    def _drop_partial_results(self) -> None:
        """Drop them so that they cannot be taken for whole ones, and to free their memory."""
        net = self.net
        for var in net.vars:
            if net.conserveMemory and not var.precious:
                var.raw_der = None
                if var.fanin:
                    var.raw_value = None
        if self.derOutputs and not net.accumulateParamDers:
            for param in net.params:
                param.der = None
        for param, der in self._earlier_ders.items():
            param.der = der


def implied_mode(derivatives: object) -> str:
    """The mode of a pass if the user chose none."""
    return "normal" if derivatives else "test"


def request_for(
    net: DagNN,
    given: Iterable[Variable],
    seeded: Iterable[Variable],
    outputs: list[str] | None,
    wrt: list[str] | None,
) -> Request:
    return Request(
        tuple(given),
        tuple(seeded),
        None if outputs is None else tuple(net.vars[outputs]),
        None if wrt is None else _named(net, wrt),
        precious=tuple([var for var in net.vars if var.precious]),
        testing=net.mode == "test",
        conserve=bool(net.conserveMemory),
    )


def _named(net: DagNN, names: list[str]) -> tuple[Variable | Parameter, ...]:
    """The variables and parameters with these names. One name may be both."""
    if unknown := set(names).difference(net.params.keys(), net.vars.keys()):
        name = min(unknown, key=names.index)
        hint = suggest(name, [*net.params.keys(), *net.vars.keys()])
        raise UnknownNameError(f"the network has no variable or parameter {name!r}. {hint}")
    return *net.vars.among(names), *net.params.among(names)


def _seed(plan: Plan, var: Variable, seed: Any) -> Array:
    """The given derivative, with the shape, type and device of its variable."""
    value = var.raw_value
    if (spec := arrays.spec_of(value)) is None:
        raise GraphError(f"{var.name!r} has a derivative to start from, but came out empty")
    checks.check_seed(var.name, seed, spec)
    if arrays.is_cell(value):
        return seed if arrays.is_array(seed) else np.full((1, 1), seed, float)
    if getattr(seed, "size", 1) > 1 or arrays.is_cell(seed):
        return arrays.shaped_like(value, seed)
    # A stock loss reads a scalar seed on the host, which saves two transfers.
    for_loss = (
        not var.fanout
        and not spec.shape
        and any(
            var in step.node.outputs and step.node.stock and isinstance(step.node.block, Loss)
            for step in plan.backward
        )
    )
    return arrays.filled_like(value, numbers(seed, "a derivative")[0], on_host=for_loss)


def _eager_backward(node: Node, wanted: list[bool], *held: list[Array]) -> Derivatives:
    """A stock block's backward pass. `held` is its inputs, parameters, outputs and `derOutputs`."""
    assert current.site is not None
    step = Step(node, current.site, *held[:2])
    step.wanted, (step.outputs, step.derOutputs) = wanted, held[2:]
    return node.block._backward(step)


def _free_values(variables: list[Variable]) -> None:
    for var in variables:
        var.raw_value = arrays.freed(var.raw_value)
