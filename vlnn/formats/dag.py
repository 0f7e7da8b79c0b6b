"""A DagNN and the struct of MatConvNet's `saveobj`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from matlab_compat import Cell, Struct, StructArray
from vlnn.base.errors import Error, ModelFileError, warn
from vlnn.dagnn import registry
from vlnn.dagnn.arrays import moved
from vlnn.dagnn.network import DagNN
from vlnn.formats import fields
from vlnn.simplenn.tidy import OLD_META

# Kept by the network itself, so a file's copies would go stale.
_DERIVED = {"fanin", "fanout", "inputIndexes", "outputIndexes", "paramIndexes"}
_DERIVED |= {"forwardTime", "backwardTime", "der"}
_SWITCHES = ("conserveMemory", "accumulateParamDers")
_LAYER_FIELDS = ("name", "type", "inputs", "outputs", "params", "block")
_PARAM_FIELDS = ("name", "value", "learningRate", "weightDecay", "trainMethod")


def from_struct(struct: Struct, complete: bool = False) -> DagNN:
    """`complete` refuses a struct that lacks an entry for some parameter."""
    rest = dict(struct)
    net = DagNN()
    for k, layer in enumerate(fields.structs_of(rest.pop("layers"), "layers")):
        _add_layer(net, dict(layer), f"layers[{k}]")
    _set_params(net, _by_name(rest.pop("params", None), "params"), complete)
    for name, entry in _by_name(rest.pop("vars", None), "vars").items():
        if name in net.vars:
            net.vars[name].precious = bool(np.any(_number(entry, "precious", False, name)))
            net.vars[name].extra = _unknown(entry)
    net.meta = fields.struct_of(rest.pop("meta", None), "meta")
    net.meta |= {name: rest.pop(name) for name in OLD_META if name in rest}
    for name in _SWITCHES:
        setattr(net, name, bool(np.any(_number(rest, name, getattr(net, name), "net"))))
    if isinstance(rest.get("mode"), str):
        net.mode = rest.pop("mode")
    net.extra = rest
    return net


def _add_layer(net: DagNN, rest: dict[str, Any], place: str) -> None:
    name = fields.text_of(rest.pop("name", None), f"{place}.name")
    type_name = fields.text_of(rest.pop("type", None), f"{place}.type")
    wiring = [fields.items_of(rest.pop(key, None)) for key in ("inputs", "outputs", "params")]
    options = fields.struct_of(rest.pop("block", None), f"the block of layer {name!r}")
    try:
        net.addLayer(name, registry.block_from(type_name, options), *wiring)
    except Error as error:
        raise ModelFileError(f"layer {name!r}: {error}") from error
    net.layers[name].extra = _unknown(rest)


def _by_name(table: Any, what: str) -> dict[str, dict[str, Any]]:
    entries = {}
    for k, entry in enumerate(map(dict, fields.structs_of(table, what))):
        name = fields.text_of(entry.pop("name", None), f"{what}[{k}].name")
        if name in entries:
            raise ModelFileError(f"two {what} are named {name!r}")
        entries[name] = entry
    return entries


def _set_params(net: DagNN, entries: dict[str, dict[str, Any]], complete: bool) -> None:
    missing = [param.name for param in net.params if param.name not in entries]
    if missing and complete:
        raise ModelFileError(
            f"the network is incomplete: its layers use {len(missing)} parameters that `params` "
            f"lacks, starting with {missing[0]!r}"
        )
    if unused := [name for name in entries if name not in net.params]:
        warn(f"{len(unused)} parameters belong to no layer and are left out: {unused[:8]}")
    for param in net.params:
        entry = entries.get(param.name, {})
        value = fields.weights_of(entry.pop("value", None), f"parameter {param.name!r}")
        param.value = None if fields.is_empty(value) else moved(value, "cpu")
        param.learningRate = _number(entry, "learningRate", param.learningRate, param.name)
        param.weightDecay = _number(entry, "weightDecay", param.weightDecay, param.name)
        if isinstance(method := entry.pop("trainMethod", None), str) and method:
            param.trainMethod = method
        param.extra = _unknown(entry)


def _number(entry: dict[str, Any], key: str, default: Any, owner: str) -> Any:
    """Take a field that is a number, or an array with one for each element of a parameter."""
    value = fields.weights_of(entry.pop(key, None), f"{key} of {owner!r}")
    if fields.is_empty(value):
        return default
    return float(value.item()) if value.size == 1 else value


def _unknown(entry: dict[str, Any]) -> dict[str, Any]:
    return {name: entry[name] for name in entry if name not in _DERIVED}


def to_struct(net: DagNN) -> Struct:
    net.rebuild()
    variables = ({"name": v.name, "precious": bool(v.precious)} | v.extra for v in net.vars)
    params = ({key: p[key] for key in _PARAM_FIELDS} | p.extra for p in net.params)
    struct = {
        "vars": _table(variables, ("name", "precious")),
        "params": _table(params, _PARAM_FIELDS),
        "layers": _table(map(_layer_entry, net.layers), _LAYER_FIELDS),
        "meta": net.meta,
    }
    return fields.for_matlab(struct | net.extra)


def _layer_entry(layer: Any) -> dict[str, Any]:
    block = layer.block.save()
    if isinstance(dict(block).get("opts"), list):
        block["opts"] = Cell(block["opts"])
    wiring = map(Cell, (layer.inputs, layer.outputs, layer.params))
    values = layer.name, registry.type_name(layer.block), *wiring, block
    return dict(zip(_LAYER_FIELDS, values, strict=True)) | layer.extra


def _table(entries: Iterable[dict[str, Any]], names: tuple[str, ...]) -> StructArray:
    return StructArray(map(Struct, entries), fields=names)
