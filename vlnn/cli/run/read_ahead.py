"""Reading the inputs on every core, ahead of the network and in bounded memory."""

import contextlib
import itertools
import math
import os
import sys
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from vlnn.cli.run.inputs import Item, Reader
from vlnn.cli.run.processes import Processes
from vlnn.cuda.runtime.staging import staging_arrays

_FEWEST_HELD, _MOST_HELD, _PIXELS_HELD = 4, 256, 1 << 24  # in images that are read ahead
# With fewer images or threads, waiting for the GIL costs less than forking.
_IMAGES_FOR_PROCESSES, _THREADS_FOR_PROCESSES = 3000, 6


class ReadAhead:
    """If the images all get one shape, each batch is read into one N x H x W x C *block*."""

    def __init__(self, reader: Reader, items: list[Item], batch: int, device: str) -> None:
        from vlnn.cpu.threads import thread_count

        self._reader, self._items, self._device = reader, items, device
        held = _PIXELS_HELD // math.prod(reader.size) if reader.size else 0  # else any may be huge
        self._held = held = min(max(held, _FEWEST_HELD), _MOST_HELD)
        self._threads, self._batch = min(thread_count(), held), min(batch, held, len(items) or 1)
        # Larger tasks take the GIL less.
        self._each = min(max(min(held, len(items)) // (4 * self._threads), 1), self._batch)
        fits = self._batch * math.prod(reader.shape[:2]) <= _PIXELS_HELD
        self._shape = reader.shape if fits else ()
        self._processes = Processes()

    def __len__(self) -> int:
        return len(self._items)

    def items(self) -> Generator[Item, None, None]:
        """In order, with their values or an error."""
        pending: deque[Future[list[Item]]] = deque()
        with contextlib.closing(self._processes), contextlib.ExitStack() as stack:
            self._start_processes()
            pool = ThreadPoolExecutor(self._threads)
            stack.callback(pool.shutdown, cancel_futures=True)
            for task in self._tasks():
                pending.append(pool.submit(self._read, *task))
                if len(pending) * self._each > self._held:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()

    def _start_processes(self) -> None:
        items, reader = self._items, self._reader
        is_long = len(items) >= _IMAGES_FOR_PROCESSES and self._threads >= _THREADS_FOR_PROCESSES
        has_others = any(item.sources for item in items)
        if has_others or not (is_long and self._shape and sys.platform == "linux"):
            return

        def read(index: int, out: np.ndarray) -> tuple[str, np.dtype]:
            item = reader.attempt(items[index], out)
            return item.error, item.stored

        if os.path.isfile(items[0].file):  # a pipe cannot be read twice
            reader.attempt(items[0])  # so that the children inherit the decoder and the kernels
        self._processes.start(self._threads, read, (self._each, *self._shape), reader.dtype)

    def _blocks(self) -> Iterator[np.ndarray | None]:
        shape, dtype = (self._batch, *self._shape), self._reader.dtype
        if self._shape and self._device == "gpu" and dtype == np.float32:
            return staging_arrays(shape)
        return (np.empty(shape, dtype) if self._shape else None for _ in itertools.count())

    def _tasks(self) -> Iterator[tuple[range, np.ndarray | None]]:
        indices = range(len(self._items))
        for first, block in zip(indices[:: self._batch], self._blocks(), strict=False):
            batch = indices[first : first + self._batch]
            for start in range(0, len(batch), self._each):
                yield batch[start : start + self._each], block

    def _read(self, indices: range, block: np.ndarray | None) -> list[Item]:
        items = self._items[indices.start : indices.stop]
        if block is None:
            return list(map(self._reader.attempt, items))
        first = indices.start % self._batch
        out = block[first : first + len(items)]
        if results := self._processes.read(indices, out):
            items = [
                item._replace(error=error) if error else item._replace(pixels=pixels, stored=stored)
                for item, pixels, (error, stored) in zip(items, out, results, strict=True)
            ]
        else:
            items = list(map(self._reader.attempt, items, out))
        return [item._replace(slot=(block, k)) for k, item in enumerate(items, first)]
