"""Kernel arguments: their types pick the compiled variant, their values fill its parameters.

A signature has one token for each argument: None, the type of a scalar, an `ArrayToken`, or a
`TupleToken`. The values follow Numba's calling convention, in which tuples are flattened.
"""

import functools
import re
import struct
from collections.abc import Container, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vlnn.base.errors import DataTypeError, DeviceError
from vlnn.cuda.view import DeviceView

Signature: TypeAlias = tuple[Any, ...]


class ArrayToken(NamedTuple):
    dtype: np.dtype
    ndim: int | None  # None for a Pointer
    contiguous: bool
    vector_width: int = 0  # for Vectors


class TupleToken(NamedTuple):
    kind: type
    members: Signature
    prepacked: bool = False  # its values were packed into one string of bytes


PROLOGUE: Signature = (
    ArrayToken(np.dtype(np.int64), None, True),
    int,
    ArrayToken(np.dtype(np.float64), None, True),
)
"""Every kernel's first arguments, for `entry`: the breadcrumb, its number, and a timestamp."""


class Prepared:
    """An argument that is flattened once, so that repeated launches need not do it."""

    __slots__ = ("token", "values")

    def __init__(self, argument: Any, pointers: bool = False) -> None:
        self.values: list[Any] = []
        (self.token,) = flatten([argument], [0] if pointers else (), self.values, [])
        layout = struct_format(expand((self.token,)))
        if isinstance(argument, tuple) and not pointers and layout.startswith("q"):
            self.values = [struct.pack(layout, *self.values)]
            self.token = _number(_tokens[self.token]._replace(prepacked=True))


# Each distinct token gets a number, so that a launch hashes a few small integers.
_tokens: list[Any] = [None]  # from 1, so that every number is true
_numbers: dict[tuple[Any, ...], int] = {}


def _number(token: ArrayToken | TupleToken) -> int:
    if token in _numbers:
        return _numbers[token]
    _tokens.append(token)
    return _numbers.setdefault(token, _tokens.index(token))  # two threads agree on the first


def expand(key: tuple[Any, ...]) -> Signature:
    """The signature that a key from `flatten` stands for."""
    return tuple(map(_expand, key))


def _expand(part: Any) -> Any:
    if isinstance(part, str):
        return ArrayToken(np.dtype(part), None, True)
    token = _tokens[part] if isinstance(part, int) else part
    return token._replace(members=expand(token.members)) if type(token) is TupleToken else token


def flatten(
    args: Iterable[Any], pointers: Container[int], values: list[Any], arrays: list[DeviceView]
) -> tuple[Any, ...]:
    """Append the arguments' parameters to `values` and their arrays to `arrays`; give their key."""
    key: list[Any] = []
    for position, arg in enumerate(args):
        kind = type(arg)
        if kind is int:
            key.append(int)
            values.append(arg)
        elif arg is None:
            key.append(None)
            values.append(0)
        elif isinstance(arg, DeviceView):
            arrays.append(arg)
            if position in pointers:
                key.append(arg.dtype.char)
                values.append(arg._address)
                continue
            token: tuple[Any, ...] = (arg.dtype, len(arg.shape), arg._contiguous, 0)
            key.append(_numbers.get(token) or _number(ArrayToken(*token)))
            values += (0, 0, arg.size, arg.dtype.itemsize, arg._address, *arg.shape, *arg.strides)
        elif kind is Prepared:
            key.append(arg.token)
            values += arg.values
        elif isinstance(arg, tuple):
            inner = range(len(arg)) if position in pointers else ()
            token = (kind, flatten(arg, inner, values, arrays), False)
            key.append(_numbers.get(token) or _number(TupleToken(*token)))
        elif isinstance(arg, (float, bool, np.number, np.bool_)):
            key.append(kind)
            values.append(arg)
        elif isinstance(arg, np.ndarray):
            raise DeviceError("A GPU kernel was given a CPU array; move it with vlnn.gpuArray.")
        else:
            raise DataTypeError(f"A GPU kernel cannot take a {kind.__name__}.")
    return tuple(key)


def struct_format(signature: Signature) -> str:
    """How `struct` vectors the values, each aligned as the GPU expects."""
    return "".join(map(_format, signature))


@functools.cache
def word_of(layout: str, position: int) -> int:
    """The index of the 64-bit word that holds value `position` of a packed `struct_format`."""
    pieces = re.findall(r"(?:0q\d+)?.", layout)
    return struct.calcsize("".join(pieces[: position + 1])) // 8 - 1


def _format(token: Any) -> str:
    if isinstance(token, TupleToken):
        members = struct_format(token.members)
        return f"0q{struct.calcsize(members)}s" if token.prepacked else members
    if isinstance(token, ArrayToken):
        return "q" if token.ndim is None else "q" * (5 + 2 * token.ndim)
    return "q" if token is None else np.dtype(token).char
