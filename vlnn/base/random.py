"""The one source of random numbers.

Generators here are counter-based: a stream is a pure function of the seed and of how many streams
came before it. Both devices therefore draw the same numbers, and the whole state is three integers.
A child process gets a seed of its own, or every worker of a data loader would draw the same.
"""

import contextlib
import hashlib
import os
import secrets
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from vlnn.base.errors import ArgumentError
from vlnn.base.site import current


class RandomState(NamedTuple):
    """Each field is small enough to survive being stored as a double."""

    seed_low: int = 0
    seed_high: int = 0
    streams: int = 0


@dataclass
class _Source:
    state: RandomState
    forks: int = 0  # since it was seeded


def _derived(*key: object) -> RandomState:
    digest = hashlib.sha256(repr(key).encode()).digest()
    return RandomState(int.from_bytes(digest[:4]), int.from_bytes(digest[4:8]))


def _first_state() -> RandomState:
    """A spawned worker inherits no state, so its seed comes from its multiprocessing name."""
    module = sys.modules.get("multiprocessing.process")
    name = module.current_process().name if module else "MainProcess"
    return RandomState() if name == "MainProcess" else _derived(name)


class _Thread(threading.local):
    source = _Source(_first_state())  # All threads share this one, except inside `own_streams`.


_lock = threading.Lock()
_thread = _Thread()


def _inherited() -> list[_Source]:
    """The sources that a child of this thread can draw from."""
    return [_Thread.source] + [_thread.source] * (_thread.source is not _Thread.source)


def _before_fork() -> None:
    _lock.acquire()  # so that the child does not inherit it from another thread
    for source in _inherited():
        source.forks += 1


def _seed_the_child() -> None:
    for source in _inherited():
        source.state, source.forks = _derived(*source.state, source.forks), 0
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_lock.release, after_in_child=_seed_the_child
    )


def rng(seed: int | Literal["default", "shuffle"]) -> None:
    """Seed dropout, `initParams` and shuffling, for the whole process and on both devices.

    As in MATLAB, a process starts from seed 0 ("default"), and "shuffle" picks a fresh one.
    A forked child's seed follows from its parent's, and differs from child to child.
    """
    high, low = divmod(_checked_seed(seed), 1 << 32)
    set_state((low, high, 0))


def _checked_seed(seed: Any) -> int:
    if isinstance(seed, str) and seed.lower() in ("default", "shuffle"):
        return secrets.randbits(64) if seed.lower() == "shuffle" else 0
    array = np.asarray(seed)
    if array.size == 1 and array.dtype.kind in "iuf":
        number = array.item()
        if 0 <= number < 1 << 64 and number == int(number):
            return int(number)
    raise ArgumentError(
        f"rng takes a whole number from 0 to 2^64 - 1, 'default' or 'shuffle'; got {seed!r}"
    )


def _checked_state(state: Iterable[float]) -> RandomState:
    numbers = np.ravel(np.asarray(state)).tolist()
    limits = (1 << 32, 1 << 32, 1 << 53)
    if len(numbers) != 3 or not all(0 <= n < top for n, top in zip(numbers, limits, strict=True)):
        raise ArgumentError(f"{numbers} is not a state of the random generator")
    return RandomState(*map(int, numbers))


def get_state() -> RandomState:
    return _thread.source.state


def set_state(state: Iterable[float]) -> None:
    """Go back to what `get_state` returned, also after a round trip through a file."""
    with _lock:
        _thread.source.state, _thread.source.forks = _checked_state(state), 0


@contextlib.contextmanager
def own_streams(state: Iterable[float]) -> Iterator[None]:
    """Give this thread a generator of its own, starting at `state`, for the block."""
    first = state if isinstance(state, RandomState) else _checked_state(state)
    outer, _thread.source = _thread.source, _Source(first)
    try:
        yield
    finally:
        _thread.source = outer


def next_stream() -> RandomState:
    """Claim a stream of random numbers; the state before the claim identifies it."""
    current.effects += 1
    with _lock:
        claimed = _thread.source.state
        _thread.source.state = claimed._replace(streams=claimed.streams + 1)
    return claimed


def host_generator() -> "np.random.Generator":
    """A NumPy generator on a new stream. Do not keep it: `get_state` does not cover it."""
    stream = next_stream()
    seed = stream.seed_high << 32 | stream.seed_low
    return np.random.Generator(np.random.Philox(key=seed, counter=stream.streams << 128))
