"""The one source of random numbers.

Generators here are counter-based: a stream is a pure function of the seed and of how many streams
came before it. Both devices therefore draw the same numbers, and the whole state is three integers.
"""

import contextlib
import secrets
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


class _Thread(threading.local):
    source = _Source(RandomState())  # All threads share this one, except inside `own_streams`.


_lock = threading.Lock()
_thread = _Thread()


def rng(seed: int | Literal["default", "shuffle"]) -> None:
    """Seed dropout, `initParams` and shuffling, for the whole process and on both devices.

    As in MATLAB, a process starts from seed 0 ("default"), and "shuffle" picks a fresh one.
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
        _thread.source.state = _checked_state(state)


@contextlib.contextmanager
def own_streams(state: Iterable[float]) -> Iterator[None]:
    """Let this thread draw from `state` on, and leave the process's state as it is."""
    outer, _thread.source = _thread.source, _Source(_checked_state(state))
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
    """A NumPy generator on a stream of its own. Draw what is needed now, and let it go."""
    stream = next_stream()
    seed = stream.seed_high << 32 | stream.seed_low
    return np.random.Generator(np.random.Philox(key=seed, counter=stream.streams << 128))
