"""What kernels import: Numba's `cuda`, `device_function`, and inline PTX.

PTX that must also run in Numba's simulator comes with a `simulated` version in Python.
"""

import time
from collections.abc import Callable
from typing import Any

from numba import cuda as numba_cuda

from vlnn.cuda.lang.numba_patches import SimulatedCuda
from vlnn.cuda.limits import SIMULATED

cuda: Any = SimulatedCuda() if SIMULATED else numba_cuda


def device_function(function: Callable[..., Any]) -> Any:
    """Always inlined, so that the local arrays passed to it can stay in registers."""
    return function if SIMULATED else numba_cuda.jit(function, device=True, forceinline=True)


def ptx(
    text: str, outputs: str = "", inputs: str = "", *, pure: bool = False, simulated: Any = None
) -> Any:
    """Inline PTX as a function of its inputs, which returns nothing, one output or a tuple.

    Each letter is an operand, numbered from $0 with the outputs first: r (32 bits), l (64 bits, or
    a pointer), f (float32), d (float64). A tuple passed as an argument fills several, and so does
    a local array where the letter has a length, as in "r[16]"; outputs written that way go into
    an array given as the first argument. A `pure` one may be moved or dropped like arithmetic.
    `simulated` is what the simulator runs instead.
    """
    if SIMULATED:
        return simulated
    from vlnn.cuda.lang.inline_ptx import inline_ptx

    return inline_ptx(text, outputs, inputs, pure)


def registers(first: int, count: int) -> str:
    """Consecutive operands as a PTX vector."""
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def _store_to_host(target: Any, value: int) -> None:
    target[0] = value


store_to_host = ptx("st.volatile.u64 [$0], $1;", "", "ll", simulated=_store_to_host)
high_product = ptx(
    "mul.hi.u64 $0, $1, $2;", "l", "ll", pure=True, simulated=lambda a, b: a * b >> 64
)
_nanoseconds = ptx("mov.u64 $0, %globaltimer;", "l", simulated=time.perf_counter_ns)
_CLOCK_BITS = (1 << 52) - 1  # what a float64 holds exactly


@device_function
def seconds() -> float:
    return (_nanoseconds() & _CLOCK_BITS) * 1e-9
