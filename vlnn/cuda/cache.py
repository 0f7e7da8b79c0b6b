"""A kernel's cubin: from the cache, or else compiled with a word of progress."""

import contextlib
import functools
import gc
import hashlib
import inspect
import itertools
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from vlnn.base.cache import cache_folder, ctrl_c_postponed, read_entry, write_entry
from vlnn.base.version import installed_version
from vlnn.cuda.arguments import Signature
from vlnn.cuda.kernel import Kernel

_PACKAGE = Path(__file__).parents[1]
_COMPILERS = ("numba", "numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink")
_compilations = itertools.count(1)


@functools.cache
def _toolchain_digest() -> bytes:
    """Of the compiler, and of all the source that a kernel may call."""
    digest = hashlib.sha256(repr([installed_version(name) for name in _COMPILERS]).encode())
    for folder in ("base", "kernels", "cuda"):
        for path in sorted((_PACKAGE / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


def _path(kernel: Kernel, signature: Signature, capability: tuple[int, int]) -> Path:
    bounds = (kernel.threads, kernel.blocks_per_multiprocessor, kernel.strided)
    identity = (kernel.body.__qualname__, kernel.variant, bounds, signature, capability)
    source = Path(inspect.getfile(kernel.body)).read_bytes()
    digest = hashlib.sha256(_toolchain_digest() + source + repr(identity).encode())
    return cache_folder() / "cuda" / f"{kernel.body.__name__}-{digest.hexdigest()[:32]}.cubin"


@contextlib.contextmanager
def _progress(kernel: Kernel) -> Iterator[None]:
    line = f"vlnn: compiling GPU kernel {next(_compilations)}, {kernel.name} (first use only)"
    logging.getLogger("vlnn").info(line)
    shown = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    if shown:
        print(line, end="\r", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if shown:
            print(" " * len(line), end="\r", file=sys.stderr, flush=True)


def cubin_for(kernel: Kernel, signature: Signature, capability: tuple[int, int]) -> bytes:
    path = _path(kernel, signature, capability)
    if (cubin := read_entry(path)) is None:
        with _progress(kernel), ctrl_c_postponed():
            from vlnn.cuda.compiler import assemble, to_ptx

            cubin, _ = assemble(to_ptx(kernel, signature, capability), capability)
        gc.collect()  # Numba's dead exceptions hold our callers' frames, and with them their arrays
        write_entry(path, cubin)
    return cubin
