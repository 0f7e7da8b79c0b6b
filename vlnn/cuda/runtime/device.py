"""The process's GPU, opened on first use."""

import numbers
import os
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from vlnn.base.errors import ArgumentError, GpuUnavailableError
from vlnn.base.settings import settings
from vlnn.base.site import current
from vlnn.cuda.drivers.detection import check_installation
from vlnn.cuda.drivers.protocol import Driver, DriverError, Function
from vlnn.cuda.jit.kernel import Kernel
from vlnn.cuda.limits import SIMULATED, Limits
from vlnn.cuda.runtime.device_asserts import DeviceAsserts
from vlnn.cuda.runtime.external_memory import ExternalMemory
from vlnn.cuda.runtime.faults import LaunchHistory
from vlnn.cuda.runtime.memory import BlockCounters, Buffer, GpuMemory, Pool, Request


class Gpu:
    """A driver with its state. A failed driver call leaves here as an explained `LaunchError`."""

    def __init__(self, driver: Driver, ordinal: int = 0) -> None:
        self.driver, self.ordinal, self.limits = driver, ordinal, driver.limits
        self.pool = Pool(driver)
        self.history = LaunchHistory(driver)
        self.asserts = DeviceAsserts(driver)
        self.external = ExternalMemory(driver, self.history)
        self.counters = BlockCounters(driver)
        self.functions: dict[tuple[Kernel, tuple[Any, ...]], Function] = {}
        self.token = object()  # identifies this device in cache keys, without keeping it alive
        self.lock = threading.RLock()  # keeps launch numbers in the order of the queue

    def checked(self, call: Any, *args: Any) -> Any:
        try:
            return call(*args)
        except DriverError as failure:
            raise self.history.explain(failure) from None

    def allocate(self, size: int) -> Buffer:
        if self.external.ended or self.external.waiting:
            self.release_external()
        now = settings()
        try:
            if now.checks == "paranoid":
                return self.pool.allocate_with_redzones(size, now.memory)
            return self.pool.allocate(size, now.memory)
        except DriverError as failure:
            raise self.history.explain(failure) from None

    def allocate_each(self, requests: Sequence[Request], total: int) -> list[Buffer]:
        if self.external.ended or self.external.waiting:
            self.release_external()
        try:
            return self.pool.allocate_each(requests, total, settings().memory)
        except DriverError as failure:
            raise self.history.explain(failure) from None

    def release_external(self) -> None:
        with self.lock:
            self.checked(self.external.release)

    def upload(self, address: int, source: np.ndarray) -> None:
        current.effects += 1
        self.checked(self.driver.upload, address, source)

    def download(self, target: np.ndarray, address: int) -> None:
        self.download_unchecked(target, address)  # first, so that it is set up during the wait
        self.synchronize()

    def download_unchecked(self, target: np.ndarray, address: int) -> None:
        """Download, leaving failed device asserts for the next synchronisation."""
        current.effects += 1
        self.checked(self.driver.download, target, address)

    def synchronize(self) -> None:
        with self.lock:
            self.checked(self.driver.synchronize)
            self.history.cleared = self.history.count
            self.release_external()
            self.asserts.collect()
            self.asserts.report()


_opening = threading.Lock()
_gpu: Gpu | None = None
_inherited: list[Gpu | None] = []  # kept, so that nothing of theirs is freed


def _forget_after_fork() -> None:
    """A child cannot use its parent's GPU, and its work on the CPU must not wait for it."""
    global _gpu
    _inherited.append(_gpu)
    _gpu = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)


def _open_driver(ordinal: int) -> Driver:
    if SIMULATED and find_spec("numba_cuda"):
        from vlnn.cuda.drivers.simulator import SimulatedDriver

        return SimulatedDriver()
    check_installation(ordinal)
    from vlnn.cuda.drivers.nvidia import NvidiaDriver

    return NvidiaDriver(ordinal)


def gpu(ordinal: int = 0) -> Gpu:
    """The process's GPU. `ordinal` counts only if none is open yet."""
    global _gpu
    if _gpu is None:
        with _opening:
            _gpu = _gpu or Gpu(_open_driver(ordinal), ordinal)
    return _gpu


def gpuDevice(index: int | None = None) -> Limits:
    """Describe the GPU in use. Before its first use, `index` (from 1) chooses which it is."""
    if index is None:
        return gpu().limits
    if not isinstance(index, numbers.Real) or not index >= 1 or index % 1 != 0:
        raise ArgumentError(f"GPUs are numbered from 1, as in MATLAB; got {index!r}.")
    opened = gpu(int(index) - 1)
    if opened.ordinal != index - 1:
        raise GpuUnavailableError(
            f"GPU {index} was asked for, but this process already uses GPU {opened.ordinal + 1}. "
            "Each process uses one GPU; start one process for each with mpiexec."
        )
    return opened.limits


def gpu_available() -> bool:
    """Whether a GPU can be used. `gpuDevice()` says why not."""
    try:
        gpu()
    except GpuUnavailableError:
        return False
    return True


def synchronize() -> None:
    """Wait for the GPU, and raise what went wrong on it. Does nothing if it was never used."""
    if _gpu is not None:
        gpu().synchronize()


def gpu_memory(*, reset_peak: bool = False, empty_pool: bool = False) -> GpuMemory:
    """Report GPU memory: after returning what is unused to the device, if `empty_pool`.

    `reset_peak` starts a new measurement of the peak, after reporting the old one.
    """
    opened = gpu()
    opened.release_external()
    if empty_pool:
        opened.checked(opened.pool.empty)
    return opened.checked(opened.pool.report, reset_peak)
