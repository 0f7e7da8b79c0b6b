"""A network's structure: its layers, variables and parameters, and the ways to edit them."""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, cast

from vlnn.base.errors import ArgumentError, GraphError, in_layer, suggest, warn
from vlnn.dagnn import registry, traits
from vlnn.dagnn.layer import Layer
from vlnn.dagnn.records import ByName, Connection, Parameter, Variable
from vlnn.dagnn.traits import is_stock
from vlnn.ops.calling import matlab_options

Names = str | Iterable[str]


class Structure:
    """The execution order and the cached plans, valid until a layer or an option is edited.

    Edits are found by comparing the layers' and blocks' attributes with copies, so that even
    `block.pad[0] = 1` is seen. The comparison is fast: most objects are identical.
    """

    def __init__(self, graph: Graph) -> None:
        layers = list(graph.layers)
        self.order = _execution_order(graph)
        self.plans: dict[Any, Any] = {}
        self._live = [vars(layer) for layer in layers]
        self._live += [vars(layer.block) for layer in layers if is_stock(layer.block)]
        self._copies = [
            {name: list(value) if type(value) is list else value for name, value in live.items()}
            for live in self._live
        ]
        self._custom = [layer.block for layer in layers if not is_stock(layer.block)]
        self._traits = self._assigned_traits()
        self._unknown = [one.block for one in layers if type(one.block) is registry.UnknownLayer]

    def is_current(self) -> bool:
        try:
            unchanged = self._live == self._copies
        except (TypeError, ValueError):  # one array was replaced by another
            return False
        unchanged = unchanged and self._traits == self._assigned_traits()
        return unchanged and not any(map(registry.is_resolvable, self._unknown))

    def _assigned_traits(self) -> list[Any]:
        return [vars(block).get(name) for block in self._custom for name in traits.DEFAULTS]


class Graph:
    """The base class of `DagNN`: its structure, without evaluation."""

    def __init__(self) -> None:
        self._layers: ByName[Connection] = ByName("layer")
        self._vars: ByName[Variable] = ByName("variable")
        self._params: ByName[Parameter] = ByName("parameter")
        self._structure: Structure | None = None

    @property
    def layers(self) -> ByName[Connection]:
        return self._layers

    @property
    def vars(self) -> ByName[Variable]:
        return self._vars

    @property
    def params(self) -> ByName[Parameter]:
        return self._params

    # Editing

    @matlab_options
    def addLayer(
        self,
        name: str,
        block: Layer,
        inputs: Names,
        outputs: Names,
        params: Names | None = None,
        *,
        skipRebuild: bool = False,
    ) -> None:
        """Add a layer, with any variables and parameters that are new. Order does not matter.

        A block that is already part of a network is copied. `skipRebuild` is never needed.
        """
        (name,) = as_names([name], "a layer's name")
        if name in self._layers:
            raise GraphError(f"there is already a layer {name!r}")
        if not isinstance(block, Layer):
            raise ArgumentError(
                f"the block of layer {name!r} must be an instance of dagnn.Layer, such as "
                f"dagnn.ReLU(); got {block!r}"
            )
        wiring = (
            as_names(inputs, "inputs"),
            as_names(outputs, "outputs"),
            as_names(params, "params"),
        )
        if block.net is None:
            block._mark_options()
        layer = Connection(name, block._unattached(), *wiring)
        self._connect(layer, len(self._layers))
        self._layers._append(name, layer)
        layer.block._attached()

    def removeLayer(self, names: Names | int) -> None:
        """Remove one layer or several, with the variables and parameters that only they used."""
        removed = self._layers[_listed(names)]
        for layer in removed:
            layer.block.attach_to(None, None)
        gone = set(removed)
        self._rewire([layer for layer in self._layers if layer not in gone])

    def setLayerInputs(self, layer: str, inputs: Names) -> list[int]:
        self._layers[layer].inputs = as_names(inputs, "inputs")
        self.rebuild()
        return list(self._layers[layer].inputIndexes)

    def setLayerOutputs(self, layer: str, outputs: Names) -> list[int]:
        self._layers[layer].outputs = as_names(outputs, "outputs")
        self.rebuild()
        return list(self._layers[layer].outputIndexes)

    def setLayerParams(self, layer: str, params: Names) -> list[int]:
        self._layers[layer].params = as_names(params, "params")
        self.rebuild()
        return list(self._layers[layer].paramIndexes)

    @matlab_options
    def renameLayer(self, oldName: str, newName: str, *, quiet: bool = False) -> None:
        self._rename(self._layers, oldName, newName, quiet)

    @matlab_options
    def renameParam(self, oldName: str, newName: str, *, quiet: bool = False) -> None:
        self._rename(self._params, oldName, newName, quiet)

    @matlab_options
    def renameVar(self, oldName: str, newName: str, *, quiet: bool = False) -> None:
        """Rename a variable. If the new name exists, the two variables become one."""
        self._rename(self._vars, oldName, newName, quiet)

    def _rename(self, table: ByName[Any], old: str, new: str, quiet: bool) -> None:
        (new,) = as_names([new], "the new name")
        if old not in table:
            if not quiet:
                warn(f"there is no {table._kind} {old!r} to rename. {suggest(old, table.keys())}")
            return
        if new == old:
            return
        if new not in table:
            table[old].name = new
        elif table is self._vars:
            self._replace_names(("inputs", "outputs"), {old: new})
        else:
            raise GraphError(f"there is already a {table._kind} {new!r}")
        self.rebuild()

    def _replace_names(self, fields: Iterable[str], new: dict[str, str]) -> None:
        for field in fields:
            for layer in self._layers:
                layer[field] = [new.get(name, name) for name in as_names(layer[field], field)]

    def rebuild(self) -> None:
        """Bring indices, `fanin` and `fanout` up to date after the layers were edited directly."""
        self._rewire(list(self._layers))

    def _rewire(self, layers: list[Connection]) -> None:
        if twice := [name for name, n in Counter(one.name for one in layers).items() if n > 1]:
            raise GraphError(f"two layers are named {twice[0]!r}")
        self._structure = None  # so that a rebuild that Ctrl-C interrupts is repeated
        self._replace_names(("inputs", "outputs"), _renamed(self._vars))
        self._replace_names(("params",), _renamed(self._params))
        used = {name for layer in layers for name in (*layer.inputs, *layer.outputs)}
        learned = {name for layer in layers for name in layer.params}
        variables = {var.name: var for var in self._vars if var.name in used}
        params = {param.name: param for param in self._params if param.name in learned}
        for var in variables.values():
            var.fanin = var.fanout = 0
        for param in params.values():
            param.fanout = 0
        self._layers._refill({layer.name: layer for layer in layers})
        self._vars._refill(variables)
        self._params._refill(params)
        seen: set[int] = set()
        for index, layer in enumerate(layers):
            block = layer.block
            if isinstance(block, registry.UnknownLayer) and registry.is_resolvable(block):
                with in_layer(layer.name):
                    layer.block = registry.block_from(block.type, block.fields)
            elif block.net is not self or id(block) in seen:
                layer.block = block._unattached()
            seen.add(id(layer.block))
            self._connect(layer, index)

    def _connect(self, layer: Connection, index: int) -> None:
        self._structure = None
        layer.block.attach_to(cast(Any, self), index)
        for name in (*layer.inputs, *layer.outputs):
            if name not in self._vars:
                self._vars._append(name, Variable(name))
        for name in layer.params:
            if name not in self._params:
                self._params._append(name, Parameter(name))
        layer.inputIndexes = self._vars._find(layer.inputs)
        layer.outputIndexes = self._vars._find(layer.outputs)
        layer.paramIndexes = self._params._find(layer.params)
        for name in set(layer.inputs):
            self._vars[name].fanout += 1
        for name in set(layer.outputs):
            self._vars[name].fanin += 1
        for name in set(layer.params):
            self._params[name].fanout += 1

    def structure(self) -> Structure:
        """The current `Structure`: the same object until a layer, block or option is edited."""
        self._refresh()
        if self._structure is None:
            self._structure = Structure(self)
        return self._structure

    def _refresh(self) -> None:
        """Rebuild after direct edits or new registrations. The network may still be incomplete."""
        if self._structure is None or not self._structure.is_current():
            self.rebuild()

    # Looking things up

    def getInputs(self) -> list[str]:
        """The variables that no layer writes."""
        return [var.name for var in self._vars if not var.fanin]

    def getOutputs(self) -> list[str]:
        """The variables that no layer reads."""
        return [var.name for var in self._vars if not var.fanout]

    def getLayerIndex(self, name: Names) -> Any:
        """The index from 0, or NaN if there is no such layer; a list for a list."""
        return self._layers._find(name)

    def getVarIndex(self, name: Names) -> Any:
        return self._vars._find(name)

    def getParamIndex(self, name: Names) -> Any:
        return self._params._find(name)

    def getLayer(self, name: Any) -> Any:
        return self._layers[name]

    def getVar(self, name: Any) -> Any:
        return self._vars[name]

    def getParam(self, name: Any) -> Any:
        return self._params[name]

    def getLayerExecutionOrder(self) -> list[int]:
        return list(self.structure().order)

    def unknown_layers(self) -> dict[str, list[str]]:
        """The names of the layers whose types are not registered, by type."""
        found: dict[str, list[str]] = {}
        for layer in self._layers:
            block = layer.block
            if isinstance(block, registry.UnknownLayer) and not registry.is_resolvable(block):
                found.setdefault(block.type, []).append(layer.name)
        return found


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def as_names(given: Any, what: str) -> list[str]:
    if given is None:
        return []
    names = _listed(given)
    if set(map(type, names)) == {str} and all(names):  # quick, since `wrt` may hold hundreds
        return names
    for name in names:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"{what} must be text that is not empty; got {name!r}")
    return list(map(str, names))


def _renamed(table: ByName[Any]) -> dict[str, str]:
    """Old and new names of the entries whose `name` was assigned directly."""
    return {old: one.name for old, one in zip(table.keys(), table, strict=True) if old != one.name}


def _execution_order(graph: Graph) -> list[int]:
    """MatConvNet's order: by the longest path from a layer to an output, longest first."""
    layers = list(graph.layers)
    writers: list[list[int]] = [[] for _ in graph.vars]
    for k, layer in enumerate(layers):
        for var in set(layer.outputIndexes):
            writers[var].append(k)
    parents = [[k for var in layer.inputIndexes for k in writers[var]] for layer in layers]
    try:
        order = list(graphlib.TopologicalSorter(dict(enumerate(parents))).static_order())
    except graphlib.CycleError as found:
        cycle = [layers[k].name for k in found.args[1]]
        error = GraphError(f"the network has a cycle: {' -> '.join(map(repr, cycle))}")
        error.layer = cycle[0]
        raise error from None
    height = [0] * len(layers)
    for k in reversed(order):
        for parent in parents[k]:
            height[parent] = max(height[parent], height[k] + 1)
    return sorted(range(len(layers)), key=lambda k: -height[k])
