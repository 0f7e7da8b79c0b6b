"""Holds driver calls back until a network's kernels are known, so that they compile in parallel.

The host never reads what it has just queued, so the calls may as well be made later, in the same
order. Any call that must see their effects, and any call from another thread, makes them first.
"""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from vlnn.cuda.jit.parallel import Job

_MOST_BYTES = 2 << 30  # allocated while frees are held back


class Backlog:
    def __init__(self, compile_all: Callable[[list[Job]], None]) -> None:
        self.postponed = 0  # kernels, in all
        self.calls: deque[Callable[[], Any]] = deque()
        self._compile_all = compile_all
        self._jobs: list[Job] = []
        self._holders: set[int] = set()  # the threads that are inside `holding`
        self._allocated = 0
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self._holders.add(threading.get_ident())
        try:
            yield
        finally:
            self._holders.discard(threading.get_ident())
        self.flush()  # after an error, the next call does this

    def postpone_compiling(self, job: Job) -> bool:
        """Whether the kernel will be compiled with the others, at the next flush."""
        with self._lock:
            if held := threading.get_ident() in self._holders:
                self._jobs.append(job)
                self.postponed += 1
            return held

    def submit(self, call: Callable[..., Any], *args: Any) -> None:
        """Make a call that only queues work on the stream: now, or after those that wait."""
        with self._lock:
            if (self.calls or self._jobs) and threading.get_ident() in self._holders:
                self.calls.append(functools.partial(call, *args))
            else:
                self.flush()
                call(*args)

    def note_allocation(self, size: int) -> None:
        self._allocated += size
        if self._allocated > _MOST_BYTES:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            jobs, self._jobs, self._allocated = self._jobs, [], 0
            self._compile_all(jobs)
            while self.calls:
                try:
                    self.calls[0]()
                except Exception:  # unlike after Ctrl-C, trying again would not help
                    self.calls.clear()
                    raise
                self.calls.popleft()
