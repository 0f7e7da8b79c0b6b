"""A real GPU, through NVIDIA's driver API."""

import contextlib
import ctypes
import itertools
import mmap
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from vlnn.base.errors import GpuUnavailableError
from vlnn.cuda.drivers.backlog import Backlog
from vlnn.cuda.drivers.protocol import DriverError, KernelNode, Relocatable
from vlnn.cuda.jit.arguments import Signature, struct_format, word_of
from vlnn.cuda.jit.cache import cubin_for, is_cached
from vlnn.cuda.jit.kernel import ENTRY, Kernel
from vlnn.cuda.jit.parallel import compile_all, start_early
from vlnn.cuda.limits import Limits, has_dependent_launch

_STAGED_BYTES = 1 << 16
_STREAM = cu.CUstream(0)


def _call(function: Callable[..., Any], *args: Any) -> Any:
    result = function(*args)
    if result[0]:
        raise DriverError(result[0].name)
    return result[1] if len(result) == 2 else result[1:]


def _driver_version() -> tuple[int, int]:
    return divmod(_call(cu.cuDriverGetVersion) // 10, 100)


class _Context:
    """Makes driver calls in the device's primary context, whichever context is current.

    Other libraries change the current context, and take their current device from it.
    """

    def __init__(self, device: Any, backlog: Backlog) -> None:
        self.backlog = backlog
        self._handle = _call(cu.cuDevicePrimaryCtxRetain, device)
        self._address, self._is_default = int(self._handle), int(device) == 0

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.backlog.calls:
            self.backlog.flush()
        return self.now(function, *args)

    def in_order(self, function: Callable[..., Any], *args: Any) -> None:
        """For a call that only queues work, and so may wait in the backlog."""
        if self.backlog.calls:
            self.backlog.submit(self.now, function, *args)
        else:
            self.now(function, *args)

    def now(self, function: Callable[..., Any], *args: Any) -> Any:
        current = int(cu.cuCtxGetCurrent()[1] or 0)
        if current == self._address:
            return _call(function, *args)
        if not current and self._is_default:  # every library would choose the same one
            _call(cu.cuCtxSetCurrent, self._handle)
            return _call(function, *args)
        _call(cu.cuCtxPushCurrent, self._handle)
        try:
            return _call(function, *args)
        finally:
            cu.cuCtxPopCurrent()


def _read_limits(device: Any) -> Limits:
    def attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call(cu.cuDeviceGetAttribute, key, device)

    limits = Limits(
        name=_call(cu.cuDeviceGetName, 128, device).split(b"\0")[0].decode(),
        capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        max_threads=attribute("MAX_THREADS_PER_BLOCK"),
        max_blocks=attribute("MAX_GRID_DIM_X"),
        driver="{}.{}".format(*_driver_version()),
    )
    if not attribute("MEMORY_POOLS_SUPPORTED"):
        raise GpuUnavailableError(f"The driver offers no memory pools on {limits.name}.")
    return limits


class _Parameters:
    """A kernel's arguments in one buffer: the cheapest form to hand to the driver."""

    def __init__(self, layout: struct.Struct) -> None:
        buffer = ctypes.create_string_buffer(layout.size)
        self.bytes = memoryview(buffer).cast("B")
        self.words = self.bytes[: layout.size & -8].cast("q")
        self._size = ctypes.c_size_t(layout.size)
        self._list = (ctypes.c_void_p * 5)(
            cu.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT,
            ctypes.addressof(buffer),
            cu.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT,
            ctypes.addressof(self._size),
            cu.CU_LAUNCH_PARAM_END_AS_INT,
        )
        self.address = ctypes.addressof(self._list)


def _configuration(kernel: Kernel, dependent: bool) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.sharedMemBytes = kernel.threads, kernel.shared_bytes
    if dependent:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


class _Function:
    """A loaded kernel. Callers hold the launch lock, since launches share its buffers."""

    def __init__(
        self, call: _Context, kernel: Kernel, signature: Signature, capability: tuple[int, int]
    ) -> None:
        self._call, self._job, self._capability = call, (kernel, signature), capability
        self._handle = None
        self._config = _configuration(kernel, has_dependent_launch(capability))
        self.layout = struct.Struct(struct_format(signature))
        self._parameters = _Parameters(self.layout)
        if is_cached(kernel, signature, capability) or not call.backlog.postpone_compiling(
            self._job
        ):
            self._load()

    def _load(self) -> Any:
        if self._handle is None:
            call, shared_bytes = self._call.now, self._config.sharedMemBytes
            module = call(cu.cuModuleLoadData, cubin_for(*self._job, self._capability))
            handle = call(cu.cuModuleGetFunction, module, ENTRY.encode())
            key = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute, handle, key, shared_bytes)
            self._handle = handle
        return self._handle

    def __call__(self, blocks: int, values: Sequence[Any]) -> None:
        self.layout.pack_into(self._parameters.bytes, 0, *values)
        self.queue(blocks, self._parameters)

    def queue(self, blocks: int, parameters: _Parameters) -> None:
        if self._handle is None or self._call.backlog.calls:
            self._call.backlog.submit(self._queue_saved, blocks, bytes(parameters.bytes))
            return
        self._config.gridDimX = blocks
        # Asking for the current context costs a third of a launch, and any other one refuses it.
        if cu.cuLaunchKernelEx(self._config, self._handle, 0, parameters.address)[0]:
            self._call.now(cu.cuLaunchKernelEx, self._config, self._handle, 0, parameters.address)

    def _queue_saved(self, blocks: int, packed: bytes) -> None:
        """With buffers of its own, since the backlog does not hold the launch lock."""
        config = _configuration(self._job[0], has_dependent_launch(self._capability))
        parameters = _Parameters(self.layout)
        config.gridDimX, parameters.bytes[:] = blocks, packed
        self._call.now(cu.cuLaunchKernelEx, config, self._load(), 0, parameters.address)

    def as_node(self, blocks: int, values: Sequence[Any]) -> Any:
        """To be handed to the driver before this function is used again."""
        self.layout.pack_into(self._parameters.bytes, 0, *values)
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.extra = self._load(), self._parameters.address
        node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
        node.gridDimX, node.blockDimX = blocks, self._config.blockDimX
        node.sharedMemBytes = self._config.sharedMemBytes
        return node


class _BoundLaunches:
    """Each launch keeps its packed arguments, and only the addresses among them are rewritten."""

    def __init__(self, launches: Sequence[Any]) -> None:
        self._launches, self._relocations = [], []
        for (function, blocks, values), relocations in launches:
            parameters = _Parameters(function.layout)
            function.layout.pack_into(parameters.bytes, 0, *values)
            self._launches.append((function.queue, blocks, parameters))
            self._relocations += [
                (parameters.words, word_of(function.layout.format, position), k, offset)
                for position, k, offset in relocations
            ]

    def __call__(self, addresses: Sequence[int]) -> None:
        for words, word, k, offset in self._relocations:
            words[word] = addresses[k] + offset
        for position, (queue, blocks, parameters) in enumerate(self._launches):
            try:
                queue(blocks, parameters)
            except DriverError as failure:
                failure.position = position
                raise


class _ExecutableGraph:
    def __init__(self, call: _Context, launches: Sequence[Any], programmatic: bool) -> None:
        self._call, graph = call, call(cu.cuGraphCreate, 0)
        self._nodes: list[Any] = []
        weakref.finalize(self, cu.cuGraphDestroy, graph).atexit = False
        for function, blocks, values in launches:
            after = [] if programmatic else self._nodes[-1:]
            node = function.as_node(blocks, values)
            self._nodes.append(
                call(cu.cuGraphAddKernelNode, graph, after or None, len(after), node)
            )
        if programmatic:
            edge = cu.CUgraphEdgeData()
            edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
            connect = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)  # CUDA 12
            for earlier, later in itertools.pairwise(self._nodes):
                call(connect, graph, [earlier], [later], [edge], 1)
        self._executable = self._call(cu.cuGraphInstantiate, graph, 0)
        weakref.finalize(self, cu.cuGraphExecDestroy, self._executable).atexit = False

    def update(self, position: int, node: Any) -> None:
        node = node.function.as_node(node.blocks, node.values)
        self._call(cu.cuGraphExecKernelNodeSetParams, self._executable, self._nodes[position], node)

    def __call__(self) -> None:
        self._call(cu.cuGraphLaunch, self._executable, _STREAM)


class NvidiaDriver:
    def __init__(self, ordinal: int) -> None:
        _call(cu.cuInit, 0)
        device = _call(cu.cuDeviceGet, ordinal)
        self.limits = _read_limits(device)
        start_early(self.limits.capability)
        try:
            self._call = _Context(
                device, Backlog(lambda jobs: compile_all(jobs, self.limits.capability))
            )
        except DriverError as error:
            raise GpuUnavailableError(f"{self.limits.name} cannot be opened: {error}.") from None
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        self._pool = self._call(cu.cuMemPoolCreate, properties)
        keep = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._call(cu.cuMemPoolSetAttribute, self._pool, keep, cu.cuuint64_t(2**64 - 1))
        self._copy_stream = self._call(
            cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        )
        self._copy_event = self._call(
            cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        )

    def allocate(self, size: int) -> int | None:
        if self._call.backlog.calls:
            self._call.backlog.note_allocation(size)
        try:
            return int(self._call.now(cu.cuMemAllocFromPoolAsync, size, self._pool, _STREAM))
        except DriverError as error:
            if error.args == ("CUDA_ERROR_OUT_OF_MEMORY",):
                return None
            raise

    def free(self, address: int) -> None:
        self._call.in_order(cu.cuMemFreeAsync, address, _STREAM)

    def trim(self) -> None:
        self.synchronize()  # frees are queued like any other work
        self._call(cu.cuMemPoolTrimTo, self._pool, 0)

    def memory(self) -> tuple[int, int, int]:
        reserved = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        free, total = self._call(cu.cuMemGetInfo)
        return int(self._call(cu.cuMemPoolGetAttribute, self._pool, reserved)), free, total

    def map_host(self, size: int) -> tuple[np.ndarray, int]:
        # The pages are ours, not the driver's, so they stay readable after a fault.
        host = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        self._call(cu.cuMemHostRegister, host.ctypes.data, size, cu.CU_MEMHOSTREGISTER_DEVICEMAP)
        return host, int(self._call(cu.cuMemHostGetDevicePointer, host.ctypes.data, 0))

    def unmap_host(self, host: np.ndarray) -> None:
        self._call(cu.cuMemHostUnregister, host.ctypes.data)

    def fill(self, address: int, word: int, count: int) -> None:
        self._call.in_order(cu.cuMemsetD32Async, address, word, count, _STREAM)

    def ordinal_of(self, address: int) -> int | None:
        key = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = cu.cuPointerGetAttribute(key, address)
        return None if status else int(ordinal)

    def order(self, earlier: int, later: int) -> None:
        event = self._call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        try:
            self._call(cu.cuEventRecord, event, cu.CUstream(earlier))
            self._call(cu.cuStreamWaitEvent, cu.CUstream(later), event, 0)
        finally:
            cu.cuEventDestroy(event)

    def synchronize_all(self) -> None:
        self._call(cu.cuCtxSynchronize)

    def upload(self, address: int, source: np.ndarray) -> None:
        if source.nbytes > _STAGED_BYTES:
            self._call(cu.cuMemcpyHtoD, address, source.ctypes.data, source.nbytes)
        else:
            # Labels and scalars must not wait for the device. The driver stages pageable memory
            # before it returns, and a fresh copy is sure to be pageable.
            staged = source.tobytes()
            self._call.in_order(cu.cuMemcpyHtoDAsync, address, staged, len(staged), _STREAM)

    def download(self, target: np.ndarray, address: int) -> None:
        self._call(cu.cuMemcpyDtoH, target.ctypes.data, address, target.nbytes)

    def begin_copies(self) -> None:
        self._call(cu.cuEventRecord, self._copy_event, _STREAM)
        self._call(cu.cuStreamWaitEvent, self._copy_stream, self._copy_event, 0)

    def download_async(self, target: np.ndarray, address: int) -> None:
        self._call(
            cu.cuMemcpyDtoHAsync, target.ctypes.data, address, target.nbytes, self._copy_stream
        )

    def wait_for_copies(self) -> None:
        self._call(cu.cuStreamSynchronize, self._copy_stream)

    def bind(self, launches: Sequence[Relocatable]) -> _BoundLaunches:
        return _BoundLaunches(launches)

    def make_graph(self, launches: Sequence[KernelNode]) -> _ExecutableGraph:
        programmatic = has_dependent_launch(self.limits.capability) and _driver_version() >= (12, 3)
        return _ExecutableGraph(self._call, launches, programmatic)

    def load(self, kernel: Kernel, signature: Signature) -> _Function:
        return _Function(self._call, kernel, signature, self.limits.capability)

    @contextlib.contextmanager
    def compiling_together(self) -> Iterator[None]:
        backlog = self._call.backlog
        before = backlog.postponed
        with backlog.holding():
            yield
        if backlog.postponed > before:  # frees were held back too, so the pool grew
            self.trim()

    def flush(self) -> None:
        if self._call.backlog.calls:
            self._call.backlog.flush()

    def synchronize(self) -> None:
        self._call(cu.cuStreamSynchronize, _STREAM)
