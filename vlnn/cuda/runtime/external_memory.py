"""Keeps memory that is shared with another library alive until the GPU has finished with it.

An array can die while kernels that use it are still queued. Within one stream that is harmless,
but the other library may work on another, where the memory would be reused too early.
"""

import weakref
from typing import Any

from vlnn.cuda.drivers.protocol import Driver
from vlnn.cuda.runtime.faults import LaunchHistory


class ExternalOwner:
    """Takes the place of a `Buffer` in arrays whose memory is shared."""

    __slots__ = ("__weakref__", "read_only")
    borrowed = exported = True
    derived = None

    read_only: bool


class ExternalMemory:
    def __init__(self, driver: Driver, history: LaunchHistory) -> None:
        self._driver, self._history = driver, history
        self._open: dict[weakref.ref, tuple[Any, bool]] = {}
        self.ended: list[weakref.ref] = []
        self.waiting: list[tuple[int, Any]] = []  # with the last launch that may use each

    def open(self, keeps: Any, other_streams: bool) -> ExternalOwner:
        """Hold `keeps` until the owner is dead and our stream, or every stream, is past it."""
        owner = ExternalOwner()
        self._open[weakref.ref(owner, self.ended.append)] = keeps, other_streams
        return owner

    def release(self) -> None:
        """Drop what the GPU has finished with. The caller holds the launch lock."""
        while self.ended:
            keeps, other_streams = self._open.pop(self.ended.pop())
            if other_streams:
                self._driver.synchronize_all()
            else:
                self.waiting.append((self._history.count, keeps))
        finished = self._history.finished()
        self.waiting = [entry for entry in self.waiting if entry[0] > finished]
