"""Runs an element-wise portable kernel on several small tensors in one launch."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from vlnn.base.geometry import ceil_div
from vlnn.cuda.jit.kernel import Item, Kernel, kernel, specialised
from vlnn.cuda.lang.indexing import int32
from vlnn.cuda.lang.intrinsics import device_function
from vlnn.cuda.lang.vectors import pick
from vlnn.cuda.limits import BLOCK
from vlnn.cuda.runtime import launch
from vlnn.kernels import elementwise, training

_TENSORS = 8  # Adam's arguments for so many nearly fill a kernel's 4 KiB
_LARGEST = 1 << 16  # elements; a larger tensor takes longer than its launch


@specialised
def _kernel_for(name: str) -> Kernel:
    body = device_function(getattr(training, name, None) or getattr(elementwise, name))

    @kernel()
    def multi_tensor(item: Item, threads: int, calls: Any) -> None:
        """Each call gets as many threads, which is enough for one element each."""
        call = pick(calls, int32(item // threads))
        body((item % threads, call[0], threads), *call[1:])

    return multi_tensor


class MultiTensor:
    """No call may read another's result, and nothing else may before `flush`."""

    def __init__(self) -> None:
        self._calls: defaultdict[tuple[str, np.dtype], list[Any]] = defaultdict(list)

    def run(
        self, dtype: np.dtype, body: Callable[..., None], count: int, *args: Any, cost: int = 1
    ) -> None:
        """As `Backend.run`, for contiguous vectors and numbers that are all of `dtype`."""
        if 0 < count <= _LARGEST:
            self._calls[body.__name__, dtype].append((count, *args))
        else:
            launch.run(body, count, *args)

    def flush(self) -> None:
        while self._calls:
            (name, _), calls = self._calls.popitem()
            calls.sort(key=lambda call: call[0])  # so that few threads are idle
            for first in range(0, len(calls), _TENSORS):
                some = calls[first : first + _TENSORS]
                threads = ceil_div(some[-1][0], BLOCK) * BLOCK
                padded = *some, *[(0, *some[0][1:])] * (_TENSORS - len(some))
                launch.launch_items(_kernel_for(name), 1, threads * len(some), threads, padded)
