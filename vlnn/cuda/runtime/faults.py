"""A ring buffer of recent launches, from which a failure is traced to its kernel and layer."""

from typing import Any, NamedTuple

from vlnn.base.errors import LaunchError
from vlnn.base.site import Site
from vlnn.cuda.drivers.protocol import Driver, DriverError
from vlnn.cuda.jit.kernel import Kernel, Pointer, kernel

# The host runs about a thousand launches ahead at most, so a failed launch is always still here.
HISTORY_LENGTH = 1 << 14
_SHOWN = 8


@kernel(threads=1)
def foreign_marker(unused: int) -> None:
    """Only writes the breadcrumb. It stands for whatever other libraries queue after it."""


@kernel(threads=1)
def graph_marker(graph_breadcrumb: Pointer) -> None:
    """Precedes a CUDA graph, whose kernels write their positions to a second breadcrumb."""
    graph_breadcrumb[0] = -1


@kernel(threads=1)
def timestamp_marker(unused: int) -> None:
    """Only writes its timestamp. In a replay, the next kernel does that in its place."""


foreign_marker.name = "a kernel that is not vlnn's"
graph_marker.name = "the start of a CUDA graph"

_CAUSES = {
    "CUDA_ERROR_LAUNCH_FAILED": "it trapped",
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": "it trapped, or met an invalid instruction",
    "CUDA_ERROR_ILLEGAL_ADDRESS": "it read or wrote outside any allocation",
    "CUDA_ERROR_MISALIGNED_ADDRESS": "it used a misaligned address",
    "CUDA_ERROR_ASSERT": "an assertion failed in it",
    "CUDA_ERROR_LAUNCH_TIMEOUT": "the display's watchdog stopped it",
    "CUDA_ERROR_ECC_UNCORRECTABLE": "the card's memory is faulty",
}


LaunchRecord = tuple[Kernel, int, list[tuple[int, ...]], str | None, Site | None]
"""The fields of a `Launch`, in a tuple that is quicker to make."""


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    shapes: list[tuple[int, ...]]  # of its arrays as they lie in memory: N x H x W x C for tensors
    op: str | None
    site: Site | None

    def __str__(self) -> str:
        where = f" ({self.site})" if self.site else ""
        if self.kernel in (foreign_marker, graph_marker):
            return self.kernel.name + where
        arrays = ", ".join("x".join(map(str, shape)) or "scalar" for shape in self.shapes)
        return (
            f"{self.kernel.name}{f' of {self.op}' if self.op else ''}{where}, "
            f"{self.blocks} blocks of {self.kernel.threads} threads, on {arrays or 'no arrays'}"
        )


FOREIGN = Launch(foreign_marker, 1, [], None, None)


def _replayed(record: LaunchRecord, iteration: int) -> Launch:
    site = record[-1]
    return Launch(*record[:-1], site and site._replace(iteration=iteration))


class LaunchHistory:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        host, self.breadcrumb_address = driver.map_host(4096)
        self._breadcrumb = host.view("int64")
        self.graph_breadcrumb_address = self.breadcrumb_address + 8
        # By its marker's number modulo `HISTORY_LENGTH`: a graph's launches, and its iteration.
        self.graphs: dict[int, tuple[list[LaunchRecord], int]] = {}
        # Likewise, for launches that were queued together: the first one's number, their records,
        # and either the iteration of a replayed evaluation or the site that they share.
        self.groups: list[tuple[Any, ...]] = [(0,)] * HISTORY_LENGTH
        self.count = 0
        self.cleared = 0  # launches up to this one are known to have ended well
        self.fatal: LaunchError | None = None

    def finished(self) -> int:
        """The last launch that is known, without waiting, to have ended."""
        return max(self.cleared, int(self._breadcrumb[0]) - 1)

    def recent(self, last: int | None = None) -> list[Launch]:
        """The launches that lead up to number `last`, oldest first."""
        last = self.count if last is None else last
        return [self.launch(n) for n in range(max(last - _SHOWN, 0) + 1, last + 1)]

    def launch(self, number: int) -> Launch:
        first = next(n for n in range(number, 0, -1) if self.groups[n % HISTORY_LENGTH][0] == n)
        _, records, iteration, site = self.groups[first % HISTORY_LENGTH]
        record: LaunchRecord = records[number - first]
        return Launch(*record[:-1], site) if iteration is None else _replayed(record, iteration)

    def error_for(self, problem: str, launches: list[Launch], lost: bool = False) -> LaunchError:
        """An error that attributes `problem` to the last of `launches`."""
        lines = [problem]
        if lost:
            lines.append("The CUDA context is lost: restart the process to use the GPU again.")
        if len(launches) > 1:
            lines += ["The last launches, oldest first:", *(f"  {one}" for one in launches)]
        error = LaunchError("\n".join(lines))
        error.context_lost, error.recent_launches = lost, tuple(map(str, launches))
        if not launches:
            return error
        culprit = launches[-1]
        error.kernel = culprit.kernel.name
        if culprit.kernel is not foreign_marker:
            error.op, error.shapes = culprit.op, tuple(culprit.shapes)
            error.grid = (culprit.blocks, culprit.kernel.threads)
        return error.locate(culprit.site)

    def explain(self, failure: DriverError, launching: bool = False) -> LaunchError:
        """Why a driver call failed: through its own fault, or through an earlier kernel's."""
        if self.fatal is not None:
            return self.after_loss()
        try:
            self._driver.synchronize()
        except DriverError as sticky:
            self.fatal = self._trace(str(sticky))
            return self.fatal
        if launching:
            launches = self.recent()
            return self.error_for(
                f"The driver refused ({failure}) to launch {launches[-1]}.", launches
            )
        return self.error_for(f"A call to the GPU's driver failed with {failure}.", [])

    def after_loss(self) -> LaunchError:
        assert self.fatal is not None
        error = LaunchError(f"The GPU is unusable since an earlier fault. {self.fatal.args[0]}")
        vars(error).update(vars(self.fatal))
        return error

    def _trace(self, status: str) -> LaunchError:
        began = int(self._breadcrumb[0])
        launches = self.recent(began)
        if launches and launches[-1].kernel is graph_marker:
            inner, iteration = self.graphs[began % HISTORY_LENGTH]
            begun = inner[: int(self._breadcrumb[1]) + 1]
            launches += [_replayed(record, iteration) for record in begun[-_SHOWN:]]
        if began <= self.cleared and (not launches or launches[-1].kernel is not foreign_marker):
            launches.append(FOREIGN)
        culprit = launches[-1].kernel.name
        cause = f": {_CAUSES[status]}" if status in _CAUSES else ""
        return self.error_for(
            f"The GPU failed in {culprit}{cause} ({status}).", launches, lost=True
        )
