"""What the runtime needs from a GPU. `nvidia` and `simulator` implement it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from vlnn.cuda.jit.arguments import Signature
from vlnn.cuda.jit.kernel import Kernel
from vlnn.cuda.limits import Limits


class DriverError(Exception):
    """A driver call failed. The runtime turns this into an error that names the cause."""

    position = 0  # of the launch that was refused, among `BoundLaunches`


class Function(Protocol):
    def __call__(self, blocks: int, values: Sequence[Any]) -> None:
        """Queue the kernel, with the values that `arguments.flatten` gave."""


class KernelNode(NamedTuple):
    """A launch with its arguments, as a CUDA graph holds it."""

    function: Function
    blocks: int
    values: list[Any]


Relocation = tuple[int, int, int]
"""(position, k, offset): the launch's value at `position` is address number k plus `offset`."""

Relocatable = tuple[KernelNode, Sequence[Relocation]]

BoundLaunches = Callable[[Sequence[int]], None]
"""Queues launches at these addresses, with every other argument fixed."""


class ExecutableGraph(Protocol):
    """A CUDA graph of kernels that run one after another. Calling it queues them all."""

    def update(self, position: int, node: KernelNode) -> None: ...

    def __call__(self) -> None: ...


class EmulatedGraph:
    """An `ExecutableGraph` for drivers that have no graphs."""

    def __init__(self, launches: Sequence[KernelNode]) -> None:
        self._launches = [one._replace(values=one.values.copy()) for one in launches]

    def update(self, position: int, node: KernelNode) -> None:
        self._launches[position].values[:] = node.values

    def __call__(self) -> None:
        for function, blocks, values in self._launches:
            function(blocks, values)


def bound(launches: Sequence[Relocatable]) -> BoundLaunches:
    """`Driver.bind` for drivers that have nothing faster."""

    def queue(addresses: Sequence[int]) -> None:
        for position, ((function, blocks, values), relocations) in enumerate(launches):
            changed = {index: addresses[k] + offset for index, k, offset in relocations}
            try:
                function(blocks, [changed.get(index, one) for index, one in enumerate(values)])
            except DriverError as failure:
                failure.position = position
                raise

    return queue


class Driver(Protocol):
    """All work is queued on the legacy default stream, in order with other libraries' work."""

    limits: Limits

    def allocate(self, size: int) -> int | None:
        """An address from the driver's pool, or None if the device is full."""

    def free(self, address: int) -> None: ...

    def trim(self) -> None:
        """Hand the pool's unused memory back to the device."""

    def memory(self) -> tuple[int, int, int]:
        """Bytes held by the pool, free on the device, and on the device in all."""

    def map_host(self, size: int) -> tuple[np.ndarray, int]:
        """Zeroed host bytes that kernels can write and that outlive a fault, and their address."""

    def unmap_host(self, host: np.ndarray) -> None: ...

    def fill(self, address: int, word: int, count: int) -> None:
        """Set `count` words of 32 bits."""

    def ordinal_of(self, address: int) -> int | None:
        """The GPU whose memory this is, if any."""

    def order(self, earlier: int, later: int) -> None:
        """Make one stream wait for the work that is queued on another."""

    def synchronize_all(self) -> None:
        """Wait for other libraries' streams too."""

    def upload(self, address: int, source: np.ndarray) -> None: ...

    def download(self, target: np.ndarray, address: int) -> None: ...

    def begin_copies(self) -> None:
        """Make the copy stream wait for the work that is queued so far."""

    def download_async(self, target: np.ndarray, address: int) -> None:
        """Queue a copy into mapped host memory on the copy stream, which overlaps the kernels."""

    def wait_for_copies(self) -> None: ...

    def load(self, kernel: Kernel, signature: Signature) -> Function: ...

    def bind(self, launches: Sequence[Relocatable]) -> BoundLaunches: ...

    def make_graph(self, launches: Sequence[KernelNode]) -> ExecutableGraph: ...

    def compiling_together(self) -> AbstractContextManager[None]:
        """Inside it, work may be held back, so that its new kernels can compile in parallel."""

    def flush(self) -> None:
        """Queue the work that is held back, before another library queues its own."""

    def synchronize(self) -> None: ...
