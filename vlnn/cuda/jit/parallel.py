"""Compiles several kernels at once, in worker processes that fill the kernel cache.

Numba compiles under a global lock, so threads would not help. The workers are children of a server
process: forking the user's own is unsafe, and spawning from it would run their script again.
"""

import atexit
import contextlib
import gc
import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from subprocess import DEVNULL, PIPE
from typing import Any

from vlnn.cpu.threads import thread_count
from vlnn.cuda.jit.arguments import PROLOGUE, Signature
from vlnn.cuda.jit.cache import compile_into_cache, cubin_for, is_cached
from vlnn.cuda.jit.kernel import Kernel, of_width

Job = tuple[Kernel, Signature]

_MOST_PROCESSES = 16  # each takes up to 400 MB
_FEWEST_JOBS = 3  # the server takes as long to start as two small kernels take to compile
_SERVER = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from vlnn.cuda.jit.parallel import serve
serve({})
"""
_idle: dict[tuple[int, int], Any] = {}  # servers from `start_early`, by compute capability


def _recipe(kernel: Kernel) -> tuple[Any, ...]:
    """What finds or builds the kernel in another process."""
    name = kernel.body.__qualname__.partition(".")[0]
    return kernel.body.__module__, name, kernel.variant, kernel.vector_width


def _rebuild(module: str, name: str, variant: tuple[Any, ...], width: int) -> Kernel:
    found = getattr(importlib.import_module(module), name)
    kernel = found(*variant) if variant else found if isinstance(found, Kernel) else Kernel(found)
    return of_width(kernel, width) if width else kernel


def _empty(unused: int) -> None:
    """It sets the compilers up, and its cache entry shows that they have been used."""


_FIRST_JOB = Kernel(_empty), (*PROLOGUE, int)


def serve(capability: tuple[int, int]) -> None:
    """Set the compilers up once, wait for the jobs, and fork a worker for each further share."""
    gc.disable()  # compiling leaves little garbage
    importlib.import_module("vlnn.cuda.backend")
    compile_into_cache(*_FIRST_JOB, capability)
    own, *shares = pickle.load(sys.stdin.buffer)
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    workers = [context.Process(target=_work, args=(share, capability)) for share in shares]
    for worker in workers:
        worker.start()
    _work(own, capability)
    for worker in workers:
        worker.join()
    os._exit(0)  # the caller would wait while Numba's objects are freed


def _work(share: list[tuple[tuple[Any, ...], Signature]], capability: tuple[int, int]) -> None:
    server = multiprocessing.parent_process()
    for recipe, signature in share:
        if server is None or server.is_alive():
            compile_into_cache(_rebuild(*recipe), signature, capability)


def _start(capability: tuple[int, int]) -> Any:
    command = [sys.executable, "-P", "-c", _SERVER.format(capability)]
    server: Any = subprocess.Popen(command, 0, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL)
    atexit.register(_stop, server)
    pickle.dump(sys.path, server.stdin)
    return server


def _stop(server: Any) -> None:
    with server:
        server.kill()


def start_early(capability: tuple[int, int]) -> None:
    """If the cache is empty, let the server set itself up while the caller loads its network."""
    if thread_count() > 1 and not is_cached(*_FIRST_JOB, capability):
        with contextlib.suppress(OSError):
            _idle[capability] = _start(capability)


def compile_all(jobs: Sequence[Job], capability: tuple[int, int]) -> None:
    """A kernel that a worker fails on stays out of the cache, to be compiled on loading."""
    processes = min(thread_count(), len(jobs), _MOST_PROCESSES)
    if len(jobs) < _FEWEST_JOBS or processes < 2:
        return
    # Convolutions take longest, so they are dealt out first. This process takes the last share.
    jobs = sorted(jobs, key=lambda job: (not job[0].name.startswith("conv_"), not job[0].variant))
    *shares, own = (jobs[first::processes] for first in range(processes))
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        server = _idle.pop(capability, None) or _start(capability)
        stack.callback(_stop, server)  # after an error or Ctrl-C
        recipes = [[(_recipe(kernel), types) for kernel, types in share] for share in shares]
        pickle.dump(recipes, server.stdin)
        for job in own:
            cubin_for(*job, capability)
        server.wait()
