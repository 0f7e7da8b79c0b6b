"""Checks a plan's sizes, types and devices before it runs, and the results of custom layers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vlnn.base.backend import Array
from vlnn.base.errors import DataTypeError, DeviceError, GraphError, ShapeError, in_layer
from vlnn.base.site import Site, current
from vlnn.dagnn.analysis import miswiring
from vlnn.dagnn.arrays import UNKNOWN, Spec, differ, is_array, is_cell, size_of, spec_of
from vlnn.dagnn.blocks import Loss, SoftMaxLoss
from vlnn.dagnn.layer import Derivatives
from vlnn.dagnn.records import Variable
from vlnn.dagnn.text import dims

if TYPE_CHECKING:
    from vlnn.dagnn.executor.plan import Node, Plan
    from vlnn.dagnn.step import Step

_MOST_CACHED_CHECKS = 64
_NOT_KNOWN = Spec(UNKNOWN, None, None)
_FLOATS = (np.float32, np.float64)  # not dtypes: an unknown type, None, equals dtype(float64)


def check_ahead(plan: Plan, values: Mapping[Variable, Any], seeds: Mapping[Variable, Any]) -> None:
    """Propagate sizes, types and devices through the stock layers, and check host labels."""
    given = tuple(map(spec_of, values.values())), tuple(map(spec_of, seeds.values()))
    key = (given, *[param.spec for param in plan.params])
    losses: Any = plan.checked.get(key)
    if losses is None:
        specs = {var: spec or _NOT_KNOWN for var, spec in zip(values, given[0], strict=True)}
        losses = _follow_specs(plan, specs, seeds)
        if len(plan.checked) >= _MOST_CACHED_CHECKS:
            plan.checked.clear()
        plan.checked[key] = losses
    for node, classes in losses:
        with in_layer(node.layer.name, "forward"):
            node.block._check_labels(values.get(node.inputs[1]), classes)


def stored_moments(plan: Plan, iteration: int, demanded: bool) -> tuple[bool, ...]:
    """Whether each batch normalisation will use its stored moments. Raises if they are invalid."""
    stored = [node.params[2] if len(node.params) > 2 else None for node in plan.bnorms]
    if plan.request.testing and _all_learnt([param and param.raw_value for param in stored]):
        return (True,) * len(stored)
    found = []
    for node, moments in zip(plan.bnorms, stored, strict=True):
        block: Any = node.block
        if plan.request.testing or (moments is not None and moments.is_frozen()):
            current.site = Site(iteration, node.layer.name, "forward")
            found.append(block._are_learnt(moments and moments.raw_value, demanded))
        else:
            found.append(False)
    current.site = None
    return tuple(found)


def _all_learnt(tables: list[Any]) -> bool:
    """The usual case, in a tenth of the time: all are C x 2 on the host, with positive sigmas."""
    plain = all(type(one) is np.ndarray and one.shape[1:] == (2,) for one in tables)
    return bool(tables) and plain and np.concatenate(tables)[:, 1].min() > 0


def _follow_specs(
    plan: Plan, specs: dict[Variable, Spec], seeds: Mapping[Variable, Any]
) -> list[tuple[Node, int]]:
    """Check each layer. Returns the losses whose number of classes is known, with that number."""
    losses = []
    for node in plan.nodes:
        with in_layer(node.layer.name, "forward"):
            specs.update(zip(node.outputs, _output_specs(node, specs), strict=True))
        if type(node.block) in (Loss, SoftMaxLoss) and node.stock:
            losses.append((node, size_of(specs[node.inputs[0]].shape)[2]))
    for var, seed in seeds.items():
        check_seed(var.name, seed, specs[var])
    return [(node, classes) for node, classes in losses if not math.isnan(classes)]


def _output_specs(node: Node, specs: Mapping[Variable, Spec]) -> list[Spec]:
    if not node.stock:
        return [_NOT_KNOWN] * len(node.outputs)
    if fault := miswiring(node.layer):
        raise GraphError(fault)
    block = node.block
    block.check_options()
    check_params(node)
    named = [(f"input {var.name!r}", specs[var]) for var in node.data]
    named += [(f"parameter {param.name!r}", param.spec) for param in node.params if param.spec]
    known = [(name, spec) for name, spec in named if spec.dtype is not None]
    for name, spec in known:
        if spec.dtype not in _FLOATS:
            raise DataTypeError(
                f"{name} is {spec.dtype}, but must be float32 or float64. Convert it with astype."
            )
        _require_alike(*known[0], name, spec)
    sizes = block._output_sizes(
        [size_of(specs[var].shape) for var in node.inputs], block._param_sizes()
    )
    if len(sizes) != len(node.outputs):
        raise GraphError(
            f"{type(block).__name__} gives {len(sizes)} output(s), but the layer names "
            f"{len(node.outputs)}: {node.layer.outputs}"
        )
    return [(known[0][1] if known else _NOT_KNOWN)._replace(shape=size) for size in sizes]


def check_params(node: Node) -> None:
    if missing := node.block._missing_params(node.block._param_sizes()):
        raise GraphError(
            f"its parameter {node.params[missing[0]].name!r} has no value. Assign one, or call "
            f"net.initParams({node.layer.name!r})."
        )


def _require_alike(first_name: str, first: Spec, name: str, spec: Spec) -> None:
    if spec.device != first.device:
        raise DeviceError(
            f"{first_name} is on the {str(first.device).upper()} but {name} is on the "
            f"{str(spec.device).upper()}. Arrays move with vlnn.gpuArray and vlnn.gather, networks "
            "with net.move and vl_simplenn_move."
        )
    if spec.dtype != first.dtype:
        raise DataTypeError(
            f"{first_name} is {first.dtype} but {name} is {spec.dtype}. Convert one with astype."
        )


def check_seed(name: str, seed: Any, owner: Spec) -> None:
    """Check an entry of `derOutputs`: it is a single number, or it matches its variable."""
    spec = spec_of(seed)
    if spec is None:
        raise DataTypeError(
            f"the derivative of {name!r} must be a number or an array; got {type(seed).__name__}"
        )
    if math.prod(spec.shape) != 1:
        _require_match(f"the derivative of {name!r}", spec, repr(name), owner)


def _require_match(name: str, spec: Spec, owner_name: str, owner: Spec) -> None:
    if is_cell(spec) or is_cell(owner) or owner.shape is UNKNOWN:
        return
    if differ(size_of(spec.shape), size_of(owner.shape)):
        raise ShapeError(
            f"{name} is {dims(size_of(spec.shape))}, but {owner_name} is "
            f"{dims(size_of(owner.shape))}"
        )
    if owner.dtype in _FLOATS:
        _require_alike(owner_name, owner, name, spec)


def checked_outputs(node: Node, inputs: list[Array], outputs: Any) -> list[Array]:
    """Check what a custom `forward` returned, and convert it to arrays."""
    return _arrays(node, "outputs", node.layer.outputs, outputs, inputs)


def checked_derivatives(node: Node, step: Step, returned: Any) -> Derivatives:
    """Check what a custom `backward` returned: each array must match its input or parameter."""
    block = type(node.block).__name__
    if not isinstance(returned, list | tuple) or len(returned) != 2:
        raise GraphError(
            f"{block}.backward must return two lists, (derInputs, derParams); got {_kind(returned)}"
        )
    layer = node.layer
    input_ders = _arrays(node, "derInputs", layer.inputs, returned[0], step.inputs)
    param_ders = _arrays(node, "derParams", layer.params, returned[1], step.inputs)
    owners = zip([*layer.inputs, *layer.params], [*step.inputs, *step.params], strict=True)
    for (name, owner), der in zip(owners, input_ders + param_ders, strict=True):
        if (spec := spec_of(der)) and (expected := spec_of(owner)):
            what = f"the derivative that {block}.backward returned for {name!r}"
            _require_match(what, spec, repr(name), expected)
    return input_ders, param_ders


def _arrays(
    node: Node, what: str, names: Sequence[str], items: Any, inputs: list[Array]
) -> list[Array]:
    """Check a list of results. A plain number is converted to the type of the layer's data."""
    source = f"{type(node.block).__name__}.{'forward' if what == 'outputs' else 'backward'}"
    if items is None and not names:
        return []
    if isinstance(items, list | tuple) and all(item is None for item in items[len(names) :]):
        items = items[: len(names)]
    if not isinstance(items, list | tuple) or len(items) != len(names):
        raise GraphError(
            f"{source} must return {what} as a list of {len(names)}, for {list(names)}; got "
            f"{_kind(items)}"
        )
    arrays: list[Array] = []
    for name, item in zip(names, items, strict=True):
        if isinstance(item, numbers.Number | np.generic):
            types = (x.dtype for x in inputs if is_array(x) and x.dtype in _FLOATS)
            item = np.asarray(item, next(types, None))
        if item is None or (isinstance(item, list) and not item):
            arrays.append(None)
        elif is_array(item):
            arrays.append(item if item.size else None)
        else:
            raise DataTypeError(
                f"{source} must give a NumPy array or a gpuArray for {name!r}; got {_kind(item)}"
            )
    return arrays


def _kind(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"
