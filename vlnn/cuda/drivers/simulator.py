"""A GPU made of host memory and Numba's simulator. NUMBA_ENABLE_CUDASIM=1 selects it."""

import contextlib
import ctypes
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numba import cuda

from vlnn.cpu.compile import compiled
from vlnn.cuda.drivers.protocol import EmulatedGraph, Function, bound
from vlnn.cuda.jit.arguments import PROLOGUE, ArrayToken, Signature, TupleToken, struct_format
from vlnn.cuda.jit.entry import entry_point
from vlnn.cuda.jit.kernel import Kernel
from vlnn.cuda.lang.vector_simulation import VectorPointer
from vlnn.cuda.limits import Limits

_CAPACITY = 1 << 30
_ALIGNMENT = 256


def _bytes_at(address: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)


class SimulatedDriver:
    limits = Limits("Numba's simulator", (0, 0), 1, 48 << 10)

    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}
        sys.setswitchinterval(2e-5)  # the simulator polls, so each barrier waits out a time slice

    def allocate(self, size: int) -> int | None:
        if size > self.memory()[1]:
            return None
        block = np.full(size + _ALIGNMENT, 0xFF, np.uint8)  # NaNs, to show up unwritten results
        block = block[-block.ctypes.data % _ALIGNMENT :][:size]
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address: int) -> None:
        del self._blocks[address]

    def memory(self) -> tuple[int, int, int]:
        held = sum(block.size for block in self._blocks.values())
        return held, _CAPACITY - held, _CAPACITY

    def map_host(self, size: int) -> tuple[np.ndarray, int]:
        host = np.zeros(size, np.uint8)
        self._blocks[host.ctypes.data] = host
        return host, host.ctypes.data

    def unmap_host(self, host: np.ndarray) -> None:
        self._blocks.pop(host.ctypes.data, None)

    def fill(self, address: int, word: int, count: int) -> None:
        _bytes_at(address, 4 * count).view(np.uint32)[:] = word

    def ordinal_of(self, address: int) -> int | None:
        blocks = list(self._blocks.items())
        return 0 if any(0 <= address - start < block.size for start, block in blocks) else None

    def upload(self, address: int, source: np.ndarray) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def download(self, target: np.ndarray, address: int) -> None:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def synchronize(self, *_: int) -> None:
        """Nothing to do: all work has ended when its call returns, and there is no pool."""

    download_async = download
    begin_copies = wait_for_copies = flush = order = synchronize_all = trim = synchronize
    compiling_together = contextlib.nullcontext
    bind = staticmethod(bound)
    make_graph = EmulatedGraph

    def load(self, kernel: Kernel, signature: Signature) -> Function:
        # Python's math module raises where a device gives NaN, so portable kernels run compiled.
        body = compiled(kernel.body) if kernel.takes_span else kernel.body
        entry = entry_point(body, kernel)

        def run(blocks: int, values: Sequence[Any]) -> None:
            remaining = iter(values)
            args = [self._rebuild(token, remaining) for token in signature]

            def thread() -> None:
                with np.errstate(all="ignore"):
                    entry(*args[: len(PROLOGUE)], tuple(args[len(PROLOGUE) :]))

            cuda.jit(thread)[blocks, kernel.threads, 0, kernel.shared_bytes]()

        return run

    def _rebuild(self, token: Any, values: Iterator[Any]) -> Any:
        if isinstance(token, TupleToken):
            if token.prepacked:
                values = iter(struct.unpack(struct_format(token.members), next(values)))
            members = [self._rebuild(member, values) for member in token.members]
            return tuple(members) if token.kind is tuple else token.kind(*members)
        if not isinstance(token, ArrayToken):
            value = next(values)
            return None if token is None else value
        if token.ndim is None:
            elements, start = self._locate(next(values), token.dtype)
            return (
                VectorPointer(elements, start, token.vector_width)
                if token.vector_width
                else elements[start:]
            )
        _, _, _, itemsize, address = (next(values) for _ in range(5))
        shape, strides = ([next(values) for _ in range(token.ndim)] for _ in range(2))
        first = _bytes_at(address, itemsize).view(token.dtype)
        return np.lib.stride_tricks.as_strided(first, shape, strides)

    def _locate(self, address: int, dtype: np.dtype) -> tuple[np.ndarray, int]:
        """A pointer as its allocation and an index, so that an overrun raises."""
        if not address:
            return np.empty(0, dtype), 0
        start = max(start for start in list(self._blocks) if start <= address)
        return self._blocks[start].view(dtype), (address - start) // dtype.itemsize
