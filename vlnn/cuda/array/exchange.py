"""Sharing memory with other libraries, through DLPack and `__cuda_array_interface__`.

NumPy makes and consumes the DLPack capsules, on arrays that hold a GPU address and are never read.
Its deleters are in C, so they are safe on any thread and at exit. Only the device is rewritten.
"""

import ctypes
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from vlnn.base.errors import DataTypeError, DeviceError, ExchangeError
from vlnn.cuda.array.views import Views, checked_dtype
from vlnn.cuda.runtime.device import gpu
from vlnn.cuda.runtime.launch import mark_foreign
from vlnn.cuda.runtime.memory import drop_derived

_A = TypeVar("_A", bound=Views)

CPU, CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLPack's kinds of device
_OUR_STREAM = 1  # the legacy default stream, in both protocols
_NO_STREAM = -1
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(capsule: Any, device: tuple[int, int]) -> Any:
    name = _capsule_name(capsule)
    field = _capsule_pointer(capsule, name) + _DEVICE_OFFSETS[name]
    (ctypes.c_int32 * 2).from_address(field)[:] = list(device)
    return capsule


def _export(array: Views) -> dict[str, Any]:
    if not array._owner.exported:
        array._owner.exported = True
        drop_derived([array])
    return {
        "version": 3,
        "shape": array.shape,
        "strides": None if array._contiguous else array.strides,
        "typestr": array.dtype.str,
        "data": (array._address, array._owner.read_only),
    }


def to_interface(array: Views) -> dict[str, Any]:
    mark_foreign()
    description = _export(array) | {"stream": _OUR_STREAM}
    return description if array.size else description | {"data": (0, False)}


def to_capsule(array: Views, stream: int | None, max_version: Any) -> Any:
    """The consumer's `stream` waits for our work, and we wait for its before reusing the memory."""
    device = gpu()
    mark_foreign()
    elsewhere = stream not in (None, 0, _OUR_STREAM)
    if elsewhere and stream != _NO_STREAM:
        device.checked(device.driver.order, _OUR_STREAM, stream)
    holder = SimpleNamespace(__array_interface__=_export(array))
    holder.keeps = device.external.open(array, other_streams=True) if elsewhere else array
    capsule = np.asarray(holder).__dlpack__(max_version=max_version)
    return _relabelled(capsule, (CUDA, device.ordinal))


def is_on_a_gpu(source: Any) -> bool:
    if hasattr(source, "__dlpack_device__"):
        return source.__dlpack_device__()[0] not in (CPU, _PINNED)
    return hasattr(source, "__cuda_array_interface__")


def borrow(cls: type[_A], source: Any) -> _A:
    """A view of another library's GPU array, which our later work sees complete."""
    importer = _from_capsule if hasattr(source, "__dlpack__") else _from_interface
    description, keeps = importer(source)
    dtype, (address, read_only) = np.dtype(description["typestr"]), description["data"]
    shape = tuple(map(int, description["shape"]))
    strides = description.get("strides") and tuple(map(int, description["strides"]))
    if 0 in shape:
        return cls._allocate(shape, checked_dtype(dtype))
    if checked_dtype(dtype) != dtype or any(
        n % dtype.itemsize for n in (address, *(strides or ()))
    ):
        raise DataTypeError(f"The elements ({dtype.str}) are misaligned, or in another byte order.")
    mark_foreign()
    owner = gpu().external.open(keeps, other_streams=False)
    owner.read_only = bool(read_only)
    return cls._view(owner, address, checked_dtype(dtype), shape, strides or None)


def _check_ordinal(ordinal: int | None) -> None:
    if ordinal is None:
        raise DeviceError("The array's address is not that of GPU memory.")
    if ordinal != (own := gpu(ordinal).ordinal):
        raise DeviceError(f"The array is on GPU {ordinal + 1}, and vlnn uses GPU {own + 1}.")


def _from_capsule(source: Any) -> tuple[dict[str, Any], Any]:
    kind, ordinal = source.__dlpack_device__()
    if kind not in (CUDA, _MANAGED):
        raise DeviceError(f"The array is not on a CUDA device (its DLPack device type is {kind}).")
    _check_ordinal(ordinal)

    def capsule(**options: Any) -> Any:
        version = {"max_version": options["max_version"]} if "max_version" in options else {}
        return _relabelled(source.__dlpack__(stream=_OUR_STREAM, **version), (CPU, 0))

    holder = SimpleNamespace()  # so that no traceback can try to print the array
    try:
        holder.array = np.from_dlpack(SimpleNamespace(__dlpack__=capsule))
    except (BufferError, RuntimeError) as error:
        raise ExchangeError(f"This {type(source).__name__} cannot be shared: {error}") from error
    return holder.array.__array_interface__, holder


def _from_interface(source: Any) -> tuple[dict[str, Any], Any]:
    description, device = source.__cuda_array_interface__, gpu()
    if description.get("mask") is not None:
        raise ExchangeError("A masked array cannot be shared.")
    if 0 not in description["shape"]:
        _check_ordinal(device.checked(device.driver.ordinal_of, description["data"][0]))
    if (stream := description.get("stream")) not in (None, 0, _OUR_STREAM):
        device.checked(device.driver.order, stream, _OUR_STREAM)
    return description, source
