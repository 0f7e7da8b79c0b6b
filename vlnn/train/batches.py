"""Splits an epoch into batches, seeds their random numbers, and fetches them ahead."""

import contextlib
import inspect
import random
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from vlnn.base.random import RandomState, host_generator, own_streams


class Seed(NamedTuple):
    """A seed that is derived from a path of numbers, not from the draws that came before.

    That is why a resumed run, a run that prefetches and a run on several ranks all draw the same.
    """

    path: tuple[int, ...]

    def child(self, *steps: int) -> "Seed":
        return Seed((*self.path, *steps))

    def state(self) -> RandomState:
        entropy = (len(self.path), *self.path)
        return RandomState(*np.random.SeedSequence(entropy).generate_state(2).tolist())

    def shuffled(self, indices: np.ndarray) -> np.ndarray:
        with own_streams(self.state()):
            return host_generator().permutation(indices)


def _seed_globals(state: RandomState) -> None:
    """Seed NumPy's and Python's generators, as MATLAB's `rng` seeds the `rand` in getBatch."""
    words = [state.seed_low, state.seed_high]
    np.random.seed(words)
    random.seed(str(words))  # given the same numbers, the two would draw the same


@contextlib.contextmanager
def global_generators_kept() -> Iterator[None]:
    numpys, pythons = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)


class SubBatch(NamedTuple):
    """The images of one evaluation. Its seeds are hashed ahead, as the GPU may wait for them."""

    indices: np.ndarray
    evaluating: RandomState
    fetching: RandomState


class RankBatch(NamedTuple):
    """A batch, and one rank's sub-batches of it."""

    indices: np.ndarray
    sub_batches: list[SubBatch]
    parts: int  # the number of sub-batches on all ranks; none is empty


def make_batches(
    indices: np.ndarray, size: int, parts: int, own: slice, seed: Seed
) -> list[RankBatch]:
    """Cut an epoch into batches, and interleave the images of each among `parts` sub-batches."""
    batches = []
    for start in range(0, len(indices), size):
        batch = indices[start : start + size]
        filled = range(min(parts, len(batch)))
        sub_batches = [
            SubBatch(batch[k::parts], seed.child(start, k).state(), seed.child(start, k, 0).state())
            for k in filled[own]
        ]
        batches.append(RankBatch(batch, sub_batches, len(filled)))
    return batches


class BatchLoader:
    """Calls getBatch."""

    def __init__(self, imdb: Any, get_batch: Callable[..., Any], prefetch: bool) -> None:
        self._imdb = imdb
        self._get_batch = get_batch
        self._prefetch = prefetch

    def fetch(self, sub_batches: Sequence[SubBatch]) -> Generator[Any, None, None]:
        """What getBatch returns for each sub-batch in turn."""
        if not self._prefetch or not sub_batches:
            yield from map(self._get, sub_batches)
        elif _takes_nargout(self._get_batch):
            for sub_batch, following in pairwise([*sub_batches, None]):
                assert sub_batch is not None
                fetched = self._get(sub_batch)
                if following is not None:
                    self._get(following, nargout=0)
                yield fetched
        else:
            with ThreadPoolExecutor(1, "vlnn-prefetch") as worker:
                coming = worker.submit(self._get, sub_batches[0])
                for following in sub_batches[1:]:
                    fetched, coming = coming.result(), worker.submit(self._get, following)
                    yield fetched
                yield coming.result()

    def _get(self, sub_batch: SubBatch, **keywords: int) -> Any:
        _seed_globals(sub_batch.fetching)
        with own_streams(sub_batch.fetching):
            return self._get_batch(self._imdb, sub_batch.indices.copy(), **keywords)


def _takes_nargout(function: Callable[..., Any]) -> bool:
    try:
        return "nargout" in inspect.signature(function).parameters
    except ValueError:  # compiled code may have no signature
        return False
