"""A SimpleNN, which is a struct both in a file and in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from matlab_compat import Cell, Struct
from vlnn.formats import fields
from vlnn.simplenn.tidy import OLD_WEIGHTS, vl_simplenn_tidy

_CELLS = ("weights", "momentum", "opts")
# MatConvNet's ops insist on doubles for these.
_DOUBLE_ROWS = {"pad", "stride", "dilate", "pool", "crop", "upsample", "numGroups", "param"}
_DOUBLE_ROWS |= {"epsilon", "subdivisions", "learningRate", "weightDecay"}


def from_struct(struct: Struct) -> Struct:
    net = Struct(struct)
    net["layers"] = fields.structs_of(struct["layers"], "layers")
    net["meta"] = fields.struct_of(dict(struct).get("meta"), "meta")
    for k, layer in enumerate(net["layers"]):
        _normalise(layer, f"layers[{k}]")
    return vl_simplenn_tidy(net)


def _normalise(layer: Struct, place: str) -> None:
    fields.text_of(dict.get(layer, "type"), f"{place}.type")
    if not fields.is_empty(dict.get(layer, "name")):
        fields.text_of(layer["name"], f"{place}.name")
    if "weights" in layer:
        items = enumerate(fields.items_of(layer["weights"]))
        layer["weights"] = [fields.weights_of(w, f"{place}.weights[{k}]") for k, w in items]
    for name in OLD_WEIGHTS:
        if name in layer and "weights" not in layer:
            layer[name] = fields.weights_of(layer[name], f"{place}.{name}")


def to_struct(net: Mapping[str, Any]) -> Struct:
    struct = Struct(vl_simplenn_tidy(net))
    struct["layers"] = Cell(map(_layer_entry, struct["layers"]))
    return fields.for_matlab(struct)


def _layer_entry(layer: Mapping[str, Any]) -> Struct:
    entry = Struct(layer)
    for name in entry:
        if name in _CELLS and type(entry[name]) in (list, tuple):
            entry[name] = Cell(entry[name])
        elif name in _DOUBLE_ROWS:
            entry[name] = _double_row(fields.for_matlab(entry[name]))
    return entry


def _double_row(value: Any) -> Any:
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iuf"
    if is_numeric and value.size and value.size == max(value.shape, default=1):
        return np.asarray(value, float).reshape(1, -1)
    return value
