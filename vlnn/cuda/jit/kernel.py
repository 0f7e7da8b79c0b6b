"""Declaring kernels. Nothing is compiled until one is launched.

A kernel is a Python function under `@kernel`. The annotation of its first parameter says how it
is run:

    item: Item   once for each item, one to a thread; launch it with `launch_items`
    span: Span   a portable kernel from `vlnn.kernels`, in a grid-stride loop; launch it with `run`
    any other    once by each thread of the grid; launch it with `launch`
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeAlias

from vlnn.base.backend import Span
from vlnn.cuda.limits import BLOCK

ENTRY = "entry"  # every compiled kernel is a module of its own, with this one symbol

Item: TypeAlias = Annotated[int, "item"]

Pointer: TypeAlias = Annotated[Any, "pointer"]
"""Annotates a parameter that takes an array, or each in a tuple, as its first element's address."""

Vectors: TypeAlias = Annotated[Any, "vectors"]
"""Like `Pointer`, but indexed in vectors of the launch's width (see `lang.vectors`)."""

_P = ParamSpec("_P")


@dataclasses.dataclass(eq=False)
class Kernel:
    body: Callable[..., None]
    threads: int = BLOCK  # in a block; grids and blocks have one dimension
    shared_bytes: int = 0  # dynamic shared memory
    blocks_per_sm: int = 1  # as in `__launch_bounds__`: it caps the registers, for occupancy
    packs: bool = False  # it fills one new buffer, and later kernels only read that
    variant: tuple[Any, ...] = ()  # the arguments of its `@specialised` factory
    vector_width: int = 0  # set by `of_width`

    def __post_init__(self) -> None:
        self.name: str = self.body.__name__
        kinds = [one.annotation for one in inspect.signature(self.body).parameters.values()]
        self.takes_item, self.takes_span = kinds[0] == Item, kinds[0] == Span
        self.vectors = frozenset(k for k, kind in enumerate(kinds) if kind == Vectors)
        self.pointers = self.vectors | {k for k, kind in enumerate(kinds) if kind == Pointer}


ItemLaunch = tuple[Kernel, int, int, Any]
"""The start of a call to `launch_items`: kernel, vector width, item count and first argument."""


def kernel(
    threads: int = BLOCK, shared_bytes: int = 0, blocks_per_sm: int = 1, packs: bool = False
) -> Callable[[Callable[..., None]], Kernel]:
    return lambda body: Kernel(body, threads, shared_bytes, blocks_per_sm, packs)


def specialised(factory: Callable[_P, Kernel]) -> Callable[_P, Kernel]:
    """Marks a function that compiles constants into a kernel. Their reprs join its cache key."""

    @functools.wraps(factory)
    def build(*args: _P.args, **kwargs: _P.kwargs) -> Kernel:
        return dataclasses.replace(factory(*args, **kwargs), variant=(*args, *kwargs.values()))

    return functools.cache(build)  # type: ignore[return-value]


@functools.cache
def of_width(declared: Kernel, vector_width: int) -> Kernel:
    return dataclasses.replace(declared, vector_width=vector_width)
