"""The entries of a network's `layers`, `vars` and `params`."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from vlnn.base.backend import Array
from vlnn.base.errors import ArgumentError, FreedVariableError, UnknownNameError, suggest
from vlnn.base.interpreter import has_one_reference
from vlnn.dagnn.arrays import Freed, Spec, as_value, describe, drop_later, spec_of
from vlnn.dagnn.text import html_table, printable
from vlnn.ops.data import channels_last, to_physical

if TYPE_CHECKING:
    from vlnn.dagnn.layer import Layer


class Record:
    """A named entry that allows `record["field"]`, as a struct does.

    `extra` holds the fields of a file that vlnn has no use for, so that saving keeps them.
    """

    __slots__ = ()
    name: str

    def __getitem__(self, key: str) -> Any:
        if not hasattr(self, key):
            fields = [name for name in dir(self) if not name.startswith("_")]
            raise UnknownNameError(f"{self.name!r} has no field {key!r}. {suggest(key, fields)}")
        return getattr(self, key)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)


def _is_misordered(value: Any) -> bool:
    """Whether the value is a bank of filters on the host whose channels are not innermost."""
    is_filter_bank = type(value) is np.ndarray and value.ndim == 4 and value.dtype.kind == "f"
    return is_filter_bank and not to_physical(value).flags.c_contiguous


def _slots(record: Any, **changes: Any) -> tuple[None, dict[str, Any]]:
    return None, {name: getattr(record, name) for name in record.__slots__} | changes


@dataclass(eq=False, repr=False, slots=True)
class Variable(Record):
    """A value that flows between layers, and the derivative with respect to it."""

    name: str
    precious: bool = False
    fanin: int = 0
    fanout: int = 0
    extra: dict[str, Any] = field(default_factory=dict)
    raw_value: Any = None  # like `value` and `der`, but a `Freed` in place of an error
    raw_der: Any = None
    is_assigned: bool = False  # the user set `value`, so the next evaluation takes it as an input

    @property
    def value(self) -> Array:
        return self._unless_freed(self.raw_value, "value")

    @value.setter
    def value(self, value: Array) -> None:
        self.raw_value = as_value(value)
        self.is_assigned = self.raw_value is not None

    @property
    def der(self) -> Array:
        return self._unless_freed(self.raw_der, "derivative")

    @der.setter
    def der(self, der: Array) -> None:
        self.raw_der = as_value(der)

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """Copies and pickles leave out the value and the derivative."""
        return _slots(self, raw_value=None, raw_der=None, is_assigned=False)

    def _unless_freed(self, held: Any, what: str) -> Array:
        if type(held) is Freed:
            raise FreedVariableError(
                f"the {what} of {self.name!r} was freed to save memory. To keep it, set "
                f"net.vars[{self.name!r}].precious = True or net.conserveMemory = False, "
                "and evaluate again."
            )
        return held

    def __repr__(self) -> str:
        precious = ", precious" if self.precious else ""
        held = f"value {describe(self.raw_value)}, der {describe(self.raw_der)}"
        return f"<Variable {self.name!r}: {held}{precious}>"


@dataclass(eq=False, repr=False, slots=True)
class Parameter(Record):
    """A learned array, its derivative, and how the trainer treats it."""

    name: str
    der: Array = None
    fanout: int = 0
    trainMethod: str = "gradient"
    learningRate: Any = 1.0
    weightDecay: Any = 1.0
    extra: dict[str, Any] = field(default_factory=dict)
    raw_value: Array = None  # `value`, without the cost of a property
    spec: Spec | None = None
    _misordered: bool = False  # each op would have to copy it into the kernels' memory order

    @property
    def value(self) -> Array:
        return self.raw_value

    @value.setter
    def value(self, value: Array) -> None:
        if isinstance(value, numbers.Number):  # a Python number has no type of its own
            like = value if isinstance(value, np.generic) else self.raw_value
            value = np.full((1, 1), value, getattr(like, "dtype", np.float32))
        self.raw_value = as_value(value)
        self.spec = spec_of(self.raw_value)
        self._misordered = _is_misordered(self.raw_value)

    def is_frozen(self) -> bool:
        rate = self.learningRate
        return not (rate if type(rate) is float else np.any(rate))

    def _reorder(self) -> None:
        """Store the value in the kernels' memory order, unless a user could still edit it."""
        if has_one_reference(lambda: self.raw_value) and self.raw_value.base is None:
            self.value = channels_last(self.raw_value)

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return _slots(self, der=None)

    def __repr__(self) -> str:
        return (
            f"<Parameter {self.name!r}: value {describe(self.raw_value)}, der {describe(self.der)}>"
        )


def replace_values(params: Iterable[Parameter], values: Iterable[Array]) -> None:
    """Assign arrays of the same shapes, types and device, without the checks of `value`."""
    for param, value in zip(params, values, strict=True):
        param.raw_value = value
        param._misordered = type(value) is np.ndarray and _is_misordered(value)


def forget_derivatives(params: Collection[Parameter]) -> None:
    drop_later([param.der for param in params])
    for param in params:
        param.der = None


class Connection(Record):
    """An entry of `net.layers`: a block, and the names of its variables and parameters."""

    # Only the name, block and wiring are in __dict__, which `Structure` watches for edits.
    __slots__ = (
        "__dict__",
        "backwardTime",
        "extra",
        "forwardTime",
        "inputIndexes",
        "outputIndexes",
        "paramIndexes",
    )

    def __init__(
        self, name: str, block: Layer, inputs: list[str], outputs: list[str], params: list[str]
    ) -> None:
        self.name = name
        self.block = block
        self.inputs = inputs
        self.outputs = outputs
        self.params = params
        self.inputIndexes: list[int] = []
        self.outputIndexes: list[int] = []
        self.paramIndexes: list[int] = []
        self.forwardTime: float | None = None
        self.backwardTime: float | None = None
        self.extra: dict[str, Any] = {}

    def __repr__(self) -> str:
        params = f", params {self.params}" if self.params else ""
        return f"<Layer {self.name!r}: {self.inputs} -> {self.outputs}{params}, {self.block!r}>"

    def _repr_html_(self) -> str:
        wiring = {"inputs": self.inputs, "outputs": self.outputs, "params": self.params}
        rows = [[key, ", ".join(names)] for key, names in wiring.items()]
        return html_table([["layer", self.name], ["block", repr(self.block)], *rows])


class NoIndex(float):
    """MatConvNet's NaN index for an unknown name. It keeps the name for error messages."""

    name: str

    def __new__(cls, name: str) -> Self:
        missing = super().__new__(cls, math.nan)
        missing.name = name
        return missing


Item = TypeVar("Item")


class ByName(Sequence[Item]):
    """A sequence whose items can also be reached by name, or by a list of names or indices."""

    def __init__(self, kind: str, names: Iterable[str] = (), items: Iterable[Item] = ()) -> None:
        self._kind = kind
        self._items = list(items)
        self._indices = {name: k for k, name in enumerate(names)}

    def __getitem__(self, key: Any) -> Any:
        if type(key) is str and key in self._indices:
            return self._items[self._indices[key]]
        if isinstance(key, slice) or (type(key) is int and 0 <= key < len(self._items)):
            return self._items[key]
        if isinstance(key, list | tuple) or (isinstance(key, np.ndarray) and key.ndim):
            return [self[one] for one in key]
        return self._items[self._position(key)]

    def _position(self, key: Any) -> int:
        if isinstance(key, NoIndex):
            key = key.name
        if isinstance(key, str):
            if key in self._indices:
                return self._indices[key]
            hint = suggest(key, self._indices)
            raise UnknownNameError(f"the network has no {self._kind} {key!r}. {hint}")
        if isinstance(key, numbers.Integral) and -len(self) <= int(key) < len(self):
            return operator.index(key) % len(self)
        raise NoSuchIndexError(
            f"there is no {self._kind} {key!r}: the network has {len(self)}, counted from 0"
        )

    def _find(self, name: str | Iterable[str]) -> Any:
        if isinstance(name, str):
            return self._indices[name] if name in self._indices else NoIndex(name)
        if not isinstance(name, Iterable):
            raise ArgumentError(f"the name of a {self._kind} must be text; got {name!r}")
        return [self._find(one) for one in name]

    def among(self, names: Iterable[str]) -> list[Item]:
        """The items with these names. Unknown names are skipped."""
        items, indices = self._items, self._indices
        return [items[indices[name]] for name in names if name in indices]

    def _append(self, name: str, item: Item) -> None:
        self._indices[name] = len(self._items)
        self._items.append(item)

    def _refill(self, items: dict[str, Item]) -> None:
        self._items = list(items.values())
        self._indices = {name: k for k, name in enumerate(items)}

    def keys(self) -> list[str]:
        """The names, in order. This also makes `dict(table)` work."""
        return list(self._indices)

    def __contains__(self, key: object) -> bool:
        return key in self._indices if isinstance(key, str) else key in self._items

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        lines = [
            repr(item) if isinstance(item, Record) else f"{printable(name)}: {item!r}"
            for name, item in zip(self._indices, self._items, strict=True)
        ]
        return "[" + ",\n ".join(lines) + "]"


class NoSuchIndexError(UnknownNameError, IndexError):
    """An index is out of range."""
