"""Reads the images of a batch on a pool of threads."""

import functools
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from time import perf_counter
from typing import Any

Task = Callable[[], Any]

_MOST_THREADS = 64
_SHARED_WITH_CALLER = 8  # from so many threads on, a caller that prepares counts as one of them
_HEAD_START_ITEMS, _HEAD_START_SECONDS = 20, 1.5e-3  # prepared before 16 threads start, at most
_POLL_SECONDS = 3e-4
_PENDING = object()


@functools.cache
def _pool() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(_MOST_THREADS, "vlnn-images")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # threads do not survive a fork


def _first(queue: deque[Any]) -> Any:
    """Take it out. Another thread may empty the queue at any time."""
    try:
        return queue.popleft()
    except IndexError:
        return None


class Reading:
    """Calls `read` on each item, in the background. By default there is a thread for each core.

    Python is several times slower on threads that take turns with the GIL. So the caller may
    `prepare` items ahead of them. Given an index, that returns a task with less Python to run in
    place of `read`, or None to prepare no more. The threads never wait for it: a disk may be slow.
    """

    def __init__(
        self,
        read: Callable[[Any], Any],
        items: Sequence[Any],
        threads: float | None = None,
        prepare: Callable[[int], Task | None] | None = None,
    ) -> None:
        from vlnn.cpu.threads import thread_count

        self._waiting = deque(enumerate(functools.partial(read, item) for item in items))
        self._ready: deque[tuple[int, Task]] = deque()
        self._outcomes: list[Any] = [_PENDING] * len(items)
        wanted = thread_count() if threads is None else threads
        if prepare:
            wanted -= wanted >= _SHARED_WITH_CALLER
            self._prepare(prepare, _HEAD_START_ITEMS, perf_counter() + _HEAD_START_SECONDS)
        count = int(max(1, min(wanted, len(items), _MOST_THREADS)))
        self._workers = [_pool().submit(self._work) for _ in range(count)]
        if prepare:
            try:
                self._prepare(prepare, len(items), math.inf)
            except BaseException:
                self.cancel()
                raise

    def _prepare(self, prepare: Callable[[int], Task | None], most: int, until: float) -> None:
        while entry := _first(self._waiting):
            k, plain = entry
            task = prepare(k)
            self._ready.append((k, task or plain))
            if task is None or len(self._ready) >= most or perf_counter() > until:
                return

    def _work(self) -> None:
        while entry := _first(self._ready) or _first(self._waiting):
            k, task = entry
            try:
                self._outcomes[k] = task()
            except Exception as error:
                self._outcomes[k] = error

    def cancel(self) -> None:
        self._waiting.clear()
        self._ready.clear()

    def wait(self) -> None:
        futures.wait(self._workers)
        self._work()  # they may have ended while the last item was being prepared

    def progress(self) -> Iterator[slice]:
        """Consecutive runs of items, each soon after it is done. Together they cover all."""
        start, count = 0, len(self._outcomes)
        while futures.wait(self._workers, _POLL_SECONDS).not_done:
            end = next((k for k in range(start, count) if self._outcomes[k] is _PENDING), count)
            if end > start:
                yield slice(start, end)
            start = end
        self.wait()
        if start < count:
            yield slice(start, count)

    def results(self, tolerated: type[Exception] | tuple[()] = ()) -> list[Any]:
        """Raises the first error, unless it is `tolerated`: that takes its item's place."""
        try:
            self.wait()
        finally:
            self.cancel()
        for outcome in self._outcomes:
            if isinstance(outcome, Exception) and not isinstance(outcome, tolerated):
                raise outcome
        return self._outcomes
