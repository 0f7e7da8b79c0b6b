"""From a kernel's Python to PTX. It needs no GPU."""

import re
from typing import Any

import numpy as np
from numba import from_dtype, types

from vlnn.cuda.jit.arguments import ArrayToken, Signature, TupleToken
from vlnn.cuda.jit.entry import entry_point
from vlnn.cuda.jit.kernel import ENTRY, Kernel
from vlnn.cuda.lang.intrinsics import cuda, device_function
from vlnn.cuda.lang.numba_patches import compiling_for
from vlnn.cuda.lang.vector_lowering import VectorPointer
from vlnn.cuda.limits import architecture, has_dependent_launch


def _numba_type(token: Any) -> Any:
    if isinstance(token, TupleToken):
        return types.BaseTuple.from_types([_numba_type(t) for t in token.members], token.kind)
    if isinstance(token, ArrayToken):
        if token.vector_width:
            return VectorPointer(token.dtype, token.vector_width)
        element = from_dtype(token.dtype)
        if token.ndim is None:
            return types.CPointer(element)
        return types.Array(element, token.ndim, "C" if token.contiguous else "A")
    return types.none if token is None else from_dtype(np.dtype(token))


def to_ptx(kernel: Kernel, signature: Signature, capability: tuple[int, int]) -> str:
    """`signature` starts with the `PROLOGUE`."""
    breadcrumb, number, timestamp, *arguments = map(_numba_type, signature)
    with compiling_for(capability):
        ptx, _ = cuda.compile_ptx(
            entry_point(device_function(kernel.body), kernel, has_dependent_launch(capability)),
            types.void(breadcrumb, number, timestamp, types.Tuple(arguments)),
            cc=(*capability, "a") if architecture(capability).endswith("a") else capability,
            launch_bounds=(kernel.threads, kernel.blocks_per_sm),
        )
    if capability < (7, 0):  # Pascal has only the older name of this fence
        ptx = ptx.replace("fence.acq_rel.gpu;", "membar.gl;")
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    return ptx.replace(mangled, ENTRY)
