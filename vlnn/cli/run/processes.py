"""Reading images in forked processes, which do not wait for each other's GIL.

A reading thread lends its task to an idle process, and copies the pixels from their shared memory.
"""

import contextlib
import gc
import math
import mmap
import os
import signal
from collections import deque
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any, NoReturn

import numpy as np

Read = Callable[[int, np.ndarray], Any]  # reads the image with this index into the array


class _Process:
    def __init__(self, read: Read, shape: tuple[int, ...], dtype: np.dtype) -> None:
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize)
        self._images = np.frombuffer(memory, dtype).reshape(shape)
        self._pipe, other_end = Pipe()
        with other_end:
            self._id = os.fork()
            if not self._id:
                self._serve(read, other_end)

    def _serve(self, read: Read, pipe: Any) -> NoReturn:
        """It ends silently on any exception, such as that which the parent's exit causes."""
        try:
            gc.freeze()  # the parent's garbage may hold GPU memory, which a child cannot free
            self._pipe.close()
            while True:
                pipe.send(list(map(read, pipe.recv(), self._images)))
        finally:
            os._exit(0)

    def read(self, indices: range, out: np.ndarray) -> list[Any]:
        self._pipe.send(indices)
        results = self._pipe.recv()
        out[...] = self._images[: len(out)]
        return results

    def kill(self) -> None:
        os.kill(self._id, signal.SIGKILL)

    def wait(self) -> None:
        os.waitpid(self._id, 0)
        self._pipe.close()


class Processes:
    """Start them while no other thread is at work, since a child inherits every lock as it is."""

    def __init__(self) -> None:
        self._all: list[_Process] = []
        self._idle: deque[_Process] = deque()

    def start(self, count: int, read: Read, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """As many as the system allows. `shape` is N x H x W x C, of the largest task."""
        with contextlib.suppress(OSError):
            for _ in range(count):
                self._all.append(_Process(read, shape, dtype))
        self._idle.extend(self._all)

    def read(self, indices: range, out: np.ndarray) -> list[Any] | None:
        """What `read` gave for each index. None if no process is idle, or if it has ended."""
        try:
            process = self._idle.pop()
            results = process.read(indices, out)
        except (IndexError, EOFError, OSError):
            return None
        self._idle.append(process)
        return results

    def close(self) -> None:
        for step in _Process.kill, _Process.wait:
            for process in self._all:
                with contextlib.suppress(OSError):  # it is gone already if SIGCHLD is ignored
                    step(process)
