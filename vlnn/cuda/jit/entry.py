"""The wrapper around every kernel: it writes the breadcrumb and any timestamp, then runs the body.

The breadcrumb is a word of host memory, into which each kernel first writes its launch's number.
A fault kills the CUDA context and is reported by some later call. The breadcrumb then still holds
the number of the last launch that began, which is the one that failed.
"""

from collections.abc import Callable
from typing import Any

from vlnn.cuda.jit.kernel import Kernel
from vlnn.cuda.lang.intrinsics import cuda, device_function, ptx, seconds, store_to_host
from vlnn.cuda.limits import SIMULATED

_wait_for_previous_kernel = ptx("griddepcontrol.wait; griddepcontrol.launch_dependents;")
_address = ptx("mov.u64 $0, $1;", "l", "l", pure=True, simulated=len)


def entry_point(
    body: Callable[..., None], kernel: Kernel, dependent: bool = False
) -> Callable[..., None]:
    """`dependent`: the kernel may start before the previous one ends, and must wait for it."""

    @device_function
    def prologue(breadcrumb: Any, number: int, timestamp: Any) -> None:
        if dependent:
            _wait_for_previous_kernel()
        if cuda.blockIdx.x == 0 and cuda.threadIdx.x == 0:
            store_to_host(breadcrumb, number)
            if _address(timestamp):
                timestamp[0] = seconds()

    def per_thread(breadcrumb: Any, number: int, timestamp: Any, args: Any) -> None:
        prologue(breadcrumb, number, timestamp)
        body(*args)

    def per_span(breadcrumb: Any, number: int, timestamp: Any, args: Any) -> None:
        prologue(breadcrumb, number, timestamp)
        first = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        body((first, args[0], cuda.gridDim.x * cuda.blockDim.x), *args[1:])

    def per_item(breadcrumb: Any, number: int, timestamp: Any, args: Any) -> None:
        prologue(breadcrumb, number, timestamp)
        item = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        while item < args[0]:
            body(item, *args[1:])
            if not SIMULATED:  # a real grid has a thread for every item
                break
            item += cuda.gridDim.x * cuda.blockDim.x

    return per_item if kernel.takes_item else per_span if kernel.takes_span else per_thread
