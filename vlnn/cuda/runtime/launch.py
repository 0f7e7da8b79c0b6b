"""The one path by which every kernel reaches the GPU."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from vlnn.base.errors import Error
from vlnn.base.geometry import ceil_div
from vlnn.base.settings import settings
from vlnn.base.site import current
from vlnn.cuda.drivers.protocol import DriverError, ExecutableGraph, Function, KernelNode
from vlnn.cuda.jit.arguments import PROLOGUE, ArrayToken, expand, flatten
from vlnn.cuda.jit.kernel import Kernel, of_width
from vlnn.cuda.limits import BLOCK, MAX_BLOCKS_PER_SM, SIMULATED
from vlnn.cuda.runtime.device import Gpu, gpu
from vlnn.cuda.runtime.device_asserts import Explain
from vlnn.cuda.runtime.faults import (
    HISTORY_LENGTH,
    Launch,
    LaunchRecord,
    foreign_marker,
    graph_marker,
)
from vlnn.cuda.runtime.memory import drop_derived
from vlnn.cuda.runtime.redzones import check_redzones_after, check_redzones_before
from vlnn.cuda.view import DeviceView


class Listener(Protocol):
    def launched(
        self, node: KernelNode, record: LaunchRecord, arrays: list[DeviceView]
    ) -> None: ...


class _Thread(threading.local):
    in_foreign_code = False
    listener: Listener | None = None


_thread = _Thread()


def launch(kernel: Kernel, blocks: int, *args: Any, timestamp: DeviceView | None = None) -> None:
    """Check, record and queue a kernel. It writes the time at which it starts to `timestamp`."""
    device = gpu()
    values: list[Any] = [0, 0, 0]
    arrays: list[DeviceView] = []
    if timestamp is not None:
        values[2], arrays = timestamp._address, [timestamp]
    key = flatten(args, kernel.pointers, values, arrays)
    shapes = [array.shape for array in arrays if array._address]
    record = kernel, blocks, shapes, current.op, current.site
    function = device.functions.get((kernel, key))
    if function is None or not 0 < blocks <= device.limits.max_blocks:
        _check_geometry(device, Launch(*record))
        function = _load(device, kernel, key)
    checks = settings().checks
    if checks == "paranoid":
        check_redzones_before(device, [array._owner for array in arrays])
    try:
        queue(device, (record,), None, function, values, blocks)
    finally:
        drop_derived(arrays)
    if checks != "launch":
        device.synchronize()
        if checks == "paranoid":
            check_redzones_after(device, [array._owner for array in arrays], Launch(*record))
    if _thread.listener is not None:
        _thread.listener.launched(KernelNode(function, blocks, values), record, arrays)
    if _thread.in_foreign_code and kernel is not foreign_marker:
        mark_foreign()


def queue(
    device: Gpu,
    records: Sequence[LaunchRecord],
    iteration: int | None,
    launches: Callable[..., None],
    values: list[Any],
    blocks: int = 0,
) -> None:
    """Number and queue `BoundLaunches`, or a `Function` with its `blocks`, once they are checked.

    The first two `values` get the breadcrumb's address and the first launch's number.
    """
    history = device.history
    if history.fatal is not None:
        raise history.after_loss()
    with device.lock:
        values[0] = history.breadcrumb_address
        values[1] = first = history.count + 1
        history.count += len(records)
        history.groups[first % HISTORY_LENGTH] = first, records, iteration, current.site
        try:
            launches(blocks, values) if blocks else launches(values)
        except DriverError as failure:
            history.count = first + failure.position
            raise history.explain(failure, launching=True) from None


def listener() -> Listener | None:
    return _thread.listener


@contextlib.contextmanager
def listening(recorder: Listener | None) -> Iterator[None]:
    """Report each launch of this thread to `recorder`."""
    outer, _thread.listener = _thread.listener, recorder
    try:
        yield
    finally:
        _thread.listener = outer


def may_replay() -> bool:
    """Replay skips the steps that a recording or a custom layer adds to each launch."""
    return _thread.listener is None and not _thread.in_foreign_code


def launch_graph(graph: ExecutableGraph, launches: list[LaunchRecord], iteration: int) -> None:
    """Queue launches that were checked when they were first made."""
    device = gpu()
    history = device.history
    graph_breadcrumb = DeviceView._view(
        None, history.graph_breadcrumb_address, np.dtype(np.int64), (1,)
    )
    with device.lock:
        history.graphs[(history.count + 1) % HISTORY_LENGTH] = launches, iteration
        launch(graph_marker, 1, graph_breadcrumb)
        device.checked(graph)


def _check_geometry(device: Gpu, planned: Launch) -> None:
    limits = device.limits
    for what, asked, least, most in (
        ("blocks", planned.blocks, 1, limits.max_blocks),
        ("threads in a block", planned.kernel.threads, 1, limits.max_threads),
        ("bytes of shared memory", planned.kernel.shared_bytes, 0, limits.shared_bytes),
    ):
        if not least <= asked <= most:
            raise device.history.error_for(
                f"{planned.kernel.name} asks for {asked} {what}, "
                f"and {limits.name} allows {least} to {most}.",
                [*device.history.recent(), planned],
            )


def _load(device: Gpu, kernel: Kernel, key: tuple[Any, ...]) -> Function:
    tokens = list(expand(key))
    for position in kernel.vectors:
        if isinstance(tokens[position], ArrayToken):
            tokens[position] = tokens[position]._replace(vector_width=kernel.vector_width)
    function = device.checked(device.driver.load, kernel, (*PROLOGUE, *tokens))
    return device.functions.setdefault((kernel, key), function)


def launch_items(kernel: Kernel, vector_width: int, count: int, *args: Any) -> None:
    """Launch a kernel that takes an `Item`, with a thread for each of `count` items."""
    blocks = 1 if SIMULATED else ceil_div(count, kernel.threads)
    launch(of_width(kernel, vector_width), blocks, count, *args)


_as_kernel = functools.cache(Kernel)


def run(kernel: Callable[..., None], count: int, *args: Any, cost: int = 1) -> None:
    """Launch a portable kernel from `vlnn.kernels` over `count` items."""
    if count:
        most = 1 if SIMULATED else gpu().limits.multiprocessors * MAX_BLOCKS_PER_SM
        launch(_as_kernel(kernel), min(ceil_div(count, BLOCK), most), int(count), *args)


def run_checked(explain: Explain, kernel: Callable[..., None], count: int, *args: Any) -> None:
    device = gpu()
    with device.lock:
        if device.asserts.full:
            device.synchronize()
        run(kernel, count, *args, device.asserts.reserve(explain))


def mark_foreign() -> None:
    """Attribute any fault between here and our next launch to another library's kernels."""
    launch(foreign_marker, 1, 0)
    gpu().checked(gpu().driver.flush)


@contextlib.contextmanager
def foreign_code() -> Iterator[None]:
    """Around code that may launch kernels of its own, before, between and after ours."""
    mark_foreign()
    outer, _thread.in_foreign_code = _thread.in_foreign_code, True
    try:
        yield
    except Exception as error:
        if not isinstance(error, Error):  # another library may have reported one of our faults
            gpu().checked(gpu().driver.synchronize)
        raise
    finally:
        _thread.in_foreign_code = outer
    if (checks := settings().checks) != "launch":
        gpu().synchronize()
    if checks == "paranoid":
        check_redzones_before(gpu(), gpu().pool.buffers())
