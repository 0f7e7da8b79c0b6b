"""Arrays as vectors in a parameter's own memory order, so that an update transposes nothing."""

import functools
from typing import TYPE_CHECKING, Any

from vlnn.base.backend import Array
from vlnn.dagnn.arrays import is_array, on_gpu, reshaped
from vlnn.ops.data import get_backend
from vlnn.ops.shapes import squeezed

if TYPE_CHECKING:
    from vlnn.cuda.ops.multi_tensor import MultiTensor


class Layout:
    """The shape, type, device and order of axes of one array. `run` is for kernels on it."""

    def __init__(self, array: Array, together: "MultiTensor | None" = None) -> None:
        self.backend = get_backend(on_gpu(array))
        self.run = self.backend.run
        if together is not None and on_gpu(array):
            self.run = functools.partial(together.run, array.dtype)
        self._shape, self._dtype, self.size = array.shape, array.dtype, array.size
        self._order, self._stored, self._undo = _axes(array.shape, array.strides)

    def flat(self, value: Any) -> Array:
        """The value as a vector in this order: a view if possible. A number fills the vector."""
        if not is_array(value):
            vector = self.empty()
            vector[...] = value
            return vector
        if value.shape != self._shape:
            value = reshaped(value, self._shape)
        return self.backend.contiguous(value.transpose(self._order), self._dtype).reshape(-1)

    def shaped(self, vector: Array) -> Array:
        return vector.reshape(self._stored).transpose(self._undo)

    def empty(self) -> Array:
        return self.backend.empty((self.size,), self._dtype)

    def reals(self, *numbers: float) -> tuple[Any, ...]:
        return tuple(map(self._dtype.type, numbers))


def same_size(a: Any, b: Any) -> bool:
    """Whether both are arrays of one size, ignoring dimensions of 1, which a file may change."""
    return is_array(a) and is_array(b) and squeezed(a.shape) == squeezed(b.shape)


@functools.lru_cache(maxsize=1024)
def _axes(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """The axes from outermost to innermost, their sizes, and the permutation that undoes it."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    undo = map(order.index, range(len(shape)))
    return tuple(order), tuple(shape[axis] for axis in order), tuple(undo)
