"""`vl_argparse`."""

from collections.abc import Iterator, Mapping
from typing import Any

from matlab_compat.errors import ArgumentError
from matlab_compat.values import Struct

_MODES = ("nonrecursive", "merge")


def vl_argparse(opts: Mapping[str, Any], args: Any = (), *modes: str, nargout: int = 1) -> Any:
    """A copy of the defaults `opts`, updated from `args`.

    `args` is a struct, or a list of name-value pairs and structs. Names match in any letter case,
    and "train.learningRate" reaches into a struct. An option whose default is a struct with fields
    is updated field by field, unless the mode "nonrecursive" is given.

    An unknown name is an error. With the mode "merge" it is added instead, and with `nargout=2` the
    result is `(opts, rest)`, where `rest` lists the unknown names and their values.
    """
    if not isinstance(opts, Mapping):
        raise ArgumentError(f"opts must be a struct or a dict; got {type(opts).__name__}")
    chosen = {str(mode).lower() for mode in modes}
    if not chosen.issubset(_MODES):
        raise ArgumentError(f"the modes of vl_argparse are {_MODES}; got {modes}")
    parser = _Parser("nonrecursive" not in chosen, "merge" in chosen, strict=nargout < 2)
    result, rest = parser.update(opts, args, prefix="")
    return result if nargout < 2 else (result, [item for pair in rest for item in pair])


class _Parser:
    def __init__(self, recursive: bool, merge: bool, strict: bool) -> None:
        self._recursive, self._merge, self._strict = recursive, merge, strict

    def update(
        self, defaults: Mapping[str, Any], args: Any, prefix: str
    ) -> tuple[Struct, list[tuple[str, Any]]]:
        result, rest = _copy(defaults), []
        for name, value in named_values(args):
            head, *inner = name.split(".")
            field = _field(result, head)
            if field not in result and not self._merge:
                if self._strict:
                    raise ArgumentError(
                        f"unknown option {prefix + head!r}; the options are {list(defaults)}"
                    )
                rest.append((name, value))
                continue
            for part in reversed(inner):
                value = {part: value}
            default = dict(defaults).get(field)
            if self._recursive and isinstance(default, Mapping) and default:
                if not isinstance(value, Mapping):
                    raise ArgumentError(
                        f"option {prefix + field!r} must be a struct; got {type(value).__name__}"
                    )
                result[field], unknown = self.update(result[field], value, f"{prefix}{field}.")
                rest += [(field, Struct(unknown))] if unknown else []
            elif self._recursive and _are_structs(value, dict(result).get(field)):
                result[field] = vl_argparse(result[field], value, "merge")
            else:
                result[field] = _copy(value)
        return result, rest


def _are_structs(*values: Any) -> bool:
    return all(isinstance(value, Mapping) for value in values)


def _copy(value: Any) -> Any:
    """Structs are values in MATLAB, so the result shares none with the arguments."""
    return Struct({name: _copy(value[name]) for name in value}) if _are_structs(value) else value


def _field(fields: Struct, name: str) -> str:
    """The field that a name means, whatever its letter case or a keyword's underscore."""
    for spelling in (name, name.removesuffix("_")):
        if spelling in fields:
            return spelling
        for field in fields:
            if field.lower() == spelling.lower():
                return field
    return name


def named_values(args: Any) -> Iterator[tuple[str, Any]]:
    """Those of a struct, or of a list of name-value pairs and structs."""
    items = iter(args if isinstance(args, list | tuple) else [] if args is None else [args])
    missing = object()
    for item in items:
        if isinstance(item, Mapping):
            yield from ((str(name), item[name]) for name in item)
        elif not isinstance(item, str):
            raise ArgumentError(f"expected an option's name or a struct; got {type(item).__name__}")
        elif (value := next(items, missing)) is missing:
            raise ArgumentError(f"option {item!r} has no value")
        else:
            yield item, value
