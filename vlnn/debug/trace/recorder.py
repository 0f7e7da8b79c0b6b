"""Records the statistics of one evaluation: queued on the device, and read once at the end.

Each tensor gets an *entry*, which holds its label and its *slot*. The slot says which row of which
device's collector will hold its statistics.
"""

import array as stdlib_array
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vlnn.base.backend import Array, Collector
from vlnn.cuda.array import gpuArray
from vlnn.dagnn.arrays import Freed, on_gpu
from vlnn.dagnn.blocks import BatchNorm, Pooling, ReLU
from vlnn.dagnn.blocks.convolution import Convolving
from vlnn.dagnn.executor.evaluator import Evaluation
from vlnn.dagnn.executor.hooks import Update
from vlnn.dagnn.executor.plan import Node
from vlnn.dagnn.executor.speculation import Speculation
from vlnn.dagnn.step import Step
from vlnn.debug.readings import ROW, LabelKey, Labels, as_floats, fill_statistics
from vlnn.debug.trace.probe import Probe
from vlnn.ops.data import get_backend

_DEVICES = 2  # slot = row * _DEVICES + (1 on the GPU, else 0)
_NONFINITE = 4  # the column of a collector's table that counts them
_UNREAD = -1  # stands for the slot of an array that is still to be measured


class _Measured(weakref.ref):
    """A weak reference to an array that was measured, with its slot."""

    __slots__ = ("nbytes", "slot")

    nbytes: int
    slot: int


class _Summary(NamedTuple):
    """What a `Recorder` gathers that is the same in every replay."""

    entries: Any
    passes: list[Any]
    params: tuple[str, ...]
    compared: list[tuple[int, str, str]]
    summed: dict[str, str]
    memory: int
    fused: bool


class Recorded(NamedTuple):
    """One evaluation's statistics. The GPU is idle when they arrive, so filling rows can wait."""

    length: int
    all_finite: bool
    rows: Callable[[], np.ndarray]  # in the order of an evaluation without fusion


def _alike(other: Any, array: Array) -> bool:
    return type(other) is type(array) and other.shape == array.shape and other.dtype == array.dtype


class Recorder:
    """Gets a `Watcher`'s events for one evaluation, and can be its `Observer`.

    speculations: the launch lists of each kind of recording that this makes.
    earlier: the parameters of the last evaluation, to measure the updates against.
    spare: older copies of the parameters. If given, `copies` gets new ones in their memory.
    probe: is shown each layer's results, if this evaluation is to be probed.
    """

    def __init__(
        self,
        evaluation: Evaluation,
        labels: Labels,
        speculations: Mapping[tuple[bool, bool], Speculation],
        earlier: Mapping[str, Array],
        spare: dict[str, Array] | None,
        probe: Probe | None,
    ) -> None:
        self.evaluation, self.probe = evaluation, probe
        self._compares = bool(earlier) or spare is not None
        self.speculation = speculations[probe is None, self._compares]
        self.params: dict[str, Array] = {}
        self.copies: dict[str, Array] = {}
        self._labels, self._earlier, self._spare = labels, earlier, spare
        self._collectors: dict[bool, Collector] = {}
        self._entries = stdlib_array.array("q")  # in fours: label, slot, size, pass
        self._passes: list[tuple[str, int, int]] = []  # (forward layer or "", time's slot, bytes)
        self._variables: set[str] = set()
        self._summed: dict[str, str] = {}  # shared parameter -> the last layer that added to it
        self._measured: dict[int, _Measured] = {}
        self._expired: list[_Measured] = []
        self._memory = 0
        self._fused = False
        self._unread: dict[int, tuple[int, Array]] = {}  # by id: the entry, and its array
        # Parameters and their derivatives outlive the passes, and are measured many at a time.
        self._late: list[tuple[int, Array]] = []  # with their entries
        self._compared: list[tuple[int, str, str]] = []  # entry, layer and name of a parameter
        self._from_host: list[Any] = []  # labels and seeds, in the order of their rows
        inputs = evaluation.inputs.values()
        self.on_gpu = evaluation.net.device == "gpu" or any(map(on_gpu, inputs))

    # The evaluator's events

    def before_forward(self, step: Step) -> None:
        self._start()
        # Leave the last convolution's output unread: a parallel branch may come before its reader.
        self._measure_unread(leaving=self._may_fuse(step.node, Convolving))
        self._note_arguments(step.node, step.inputs, step.params)
        if step.node.foreign:  # it may write into its arguments
            self.flush()

    def after_forward(self, step: Step) -> None:
        node, layer = step.node, step.layer
        for name, value in zip(node.layer.outputs, step.outputs, strict=True):
            self._variables.add(name)
            self._note_result((layer, "forward", "value", name), value, node)
        if self.probe is not None:
            self.probe.after_layer(node, step.inputs, step.outputs)
        self._end_pass(layer)

    def before_fused(self, x: Array) -> Collector:
        self._start()
        return self._collector(on_gpu(x))

    def after_fused(self, nodes: list[Node], x: Array, y: Array) -> None:
        """The kernel has measured `x` and the output of each layer."""
        self._fused = True
        slot, *outputs = self._fused_slots(on_gpu(x))
        self._was_read(x, slot)
        for node, slot in zip(nodes, outputs, strict=True):
            inputs, params = ([one.raw_value for one in own] for own in (node.inputs, node.params))
            self._note_arguments(node, inputs, params)
            layer, (name,) = node.layer.name, node.layer.outputs
            self._variables.add(name)
            self._enter((layer, "forward", "value", name), slot, y.size)
            if node is nodes[-1]:
                self._remember(y, slot)
            if self.probe is not None:  # a batch normalisation comes first, and a ReLU last
                self.probe.after_layer(node, [x], [y])
            self._end_pass(layer)

    def before_backward(self, step: Step) -> None:
        self._start()
        node = step.node
        if not self._may_fuse(node, ReLU):  # a ReLU's kernel measures the derivative that it reads
            self._measure_unread()
        if self._may_fuse(node, ReLU | BatchNorm):
            step.statistics = self._collector(on_gpu(step.derOutputs[0]))
            step.statistics.fused_rows = ()
        if self.evaluation.forward_values is not None:
            self._note_arguments(node, step.inputs, step.params)
        for name, der in zip(node.layer.outputs, step.derOutputs, strict=True):
            is_new = self._slot_of(der) is None and id(der) not in self._unread
            if is_new or name in self.evaluation.derOutputs:
                self._note((step.layer, "backward", "der total", name), der)
        if node.foreign:
            self.flush()

    def after_backward(self, step: Step) -> None:
        node, layer = step.node, step.layer
        if step.statistics and (slots := self._fused_slots(on_gpu(step.derOutputs[0]))):
            if slots[1:]:
                self._was_read(step.derOutputs[0], slots[0])
            if step.derInputs[0] is not None:
                self._remember(step.derInputs[0], slots[-1])
        kind = "der" if step.addend is None else "der total"
        for name, der in zip(node.layer.inputs, step.derInputs, strict=True):
            self._note_result((layer, "backward", kind, name), der, node)
        for param, der in zip(node.params, step.derParams, strict=True):
            if param.der is not None:
                self._summed[param.name] = layer
            label = layer, "backward", "param der", param.name
            if param.der is None and der is not None and not node.foreign:
                self._late.append((self._enter(label, _UNREAD, der.size), der))
            else:  # a term that is about to be added to the total, and freed
                self._note(label, der, again=node.foreign)
        self._end_pass("")

    def summary(self) -> list[Any]:
        """Parameters are compared outside the replay, since that depends on the last evaluation."""
        self._measure_waiting()
        lists = self._entries[:], self._passes.copy(), tuple(self.params), self._compared
        seen = _Summary(*lists, self._summed, self._live_bytes(), self._fused)
        probed = self.probe and self.probe.summary()
        return [seen, self._collector(True).summary(), self._from_host, probed]

    def resume(self, summary: list[Any]) -> None:
        seen, collector, from_host, probed = summary
        if self.probe is not None:
            self.probe.resume(probed)
        self._entries, self._passes = seen.entries[:], seen.passes.copy()
        self._summed, self._memory, self._fused = seen.summed, seen.memory, seen.fused
        self._compared, params = seen.compared, self.evaluation.net.params.among(seen.params)
        self.params = {param.name: param.raw_value for param in params}
        self._collector(True).resume(collector)
        for value in from_host:
            self._measure(as_floats(value))

    def end(self) -> None:
        """Measure the derivatives that are sums over layers or over sub-batches."""
        self._measure_waiting()
        self._compare_params()
        params = self.evaluation.net.params
        for name, layer in self._summed.items():
            self._note((layer, "backward", "param der total", name), params[name].der)
        self._end_pass("")
        if self.probe is not None:
            self.probe.end()

    def note_updates(self, updates: Sequence[Update]) -> None:
        measured = self._measure_many([(one.after, one.before, False) for one in updates])
        labels, number = self._labels, len(self._passes)
        entries: list[int] = []
        for (layer, name, _, _, after), (slot, _) in zip(updates, measured, strict=True):
            size = after.size
            entries += labels[layer, "update", "update", name], slot + _DEVICES, size, number
            entries += labels[layer, "update", "updated", name], slot, size, number
        self._entries.fromlist(entries)
        self._end_pass("")

    # Measuring

    def _collector(self, gpu: bool) -> Any:
        return self._collectors.get(gpu) or self._collectors.setdefault(
            gpu, get_backend(gpu).collector()
        )

    def _fused_slots(self, gpu: bool) -> list[int]:
        return [row * _DEVICES + gpu for row in self._collector(gpu).fused_rows]

    def _start(self) -> None:
        """Add an empty pass, whose end time is the start time of the first."""
        if not self._passes:
            self._end_pass("")

    def _clock(self) -> int:
        return self._collector(self.on_gpu).clock() * _DEVICES + self.on_gpu

    def flush(self) -> None:
        """Launch all pending measurements, before other code can write into their arrays."""
        self._measure_waiting()
        self._compare_params()

    def _measure(self, array: Array) -> int:
        gpu = isinstance(array, gpuArray)
        return self._collector(gpu).measure(array) * _DEVICES + gpu

    def _measure_many(self, tasks: list[tuple[Any, ...]]) -> list[tuple[int, Array]]:
        """For each of `Collector.measure_many`'s tasks, its slot and any copy."""
        devices, results = [type(task[0]) is gpuArray for task in tasks], {}
        for gpu in set(devices):
            own = [task for task, device in zip(tasks, devices, strict=True) if device is gpu]
            measured = self._collector(gpu).measure_many(own)
            results[gpu] = iter([(row * _DEVICES + gpu, copy) for row, copy in measured])
        return [next(results[gpu]) for gpu in devices]

    def _enter(self, label: LabelKey, slot: int, size: int) -> int:
        """Add an entry, and return the index of its slot in `_entries`."""
        self._entries.extend((self._labels[label], slot, size, len(self._passes)))
        return len(self._entries) - 3

    def _note(self, label: LabelKey, value: Any, again: bool = False) -> None:
        """Add an entry for an array, which is measured only if it is new, or if `again`."""
        if (array := as_floats(value)) is not None:
            known = self._slot_of(array)
            slot = self._measure(array) if known is None or again else known
            if known is None:
                self._remember(array, slot)
                if self.on_gpu and not on_gpu(array):
                    self._from_host.append(value)
            elif again:
                self._measured[id(array)].slot = slot
            self._enter(label, slot, array.size)

    def _note_result(self, label: LabelKey, value: Array, node: Node) -> None:
        """These layers' results are left unread, since the next kernel can often measure them."""
        if value is not None and self._may_fuse(node, Convolving | Pooling):
            self._unread[id(value)] = self._enter(label, _UNREAD, value.size), value
        else:
            self._note(label, value, again=node.foreign)

    def _may_fuse(self, node: Node, kind: Any) -> bool:
        fusing = self.evaluation.observer is not None
        return fusing and isinstance(node.block, kind) and node.stock

    def _note_arguments(self, node: Node, inputs: Iterable[Any], params: Iterable[Any]) -> None:
        layer = node.layer.name
        for name, value in zip(node.layer.inputs, inputs, strict=True):
            if name not in self._variables and type(value) is not Freed:
                self._variables.add(name)
                self._note((layer, "forward", "input", name), value)
        for name, value in zip(node.layer.params, params, strict=True):
            if name not in self.params:
                self.params[name] = value
                if (array := as_floats(value)) is not None:
                    entry = self._enter((layer, "forward", "param", name), _UNREAD, array.size)
                    if self._compares:
                        self._compared.append((entry, layer, name))
                    else:
                        self._late.append((entry, array))

    def _measure_waiting(self) -> None:
        """After this, no array stays alive only to be measured."""
        self._measure_unread()
        late, self._late = self._late, []
        for entry, array in late:
            self._entries[entry] = self._measure(array)
        for collector in self._collectors.values():
            collector.flush()

    def _compare_params(self) -> None:
        late, self._compared = self._compared, []
        tasks = [self._task_for(name) for _, _, name in late]
        measured = self._measure_many(tasks)
        for (entry, layer, name), task, (slot, copy) in zip(late, tasks, measured, strict=True):
            self._entries[entry] = slot
            if copy is not None:
                self.copies[name] = copy
            if task[1:] and task[1] is not task[0]:
                self._enter((layer, "update", "update", name), slot + _DEVICES, task[0].size)

    def _task_for(self, param: str) -> tuple[Any, ...]:
        """The arguments of `measure_change`. A new parameter is compared with itself."""
        array, earlier = as_floats(self.params[param]), self._earlier.get(param)
        comparable = _alike(earlier, array)
        if self._spare is None:
            return (array, earlier, False) if comparable else (array,)
        spare = self._spare.pop(param, None)
        spare = spare if _alike(spare, array) else None
        return array, earlier if comparable else array, True, spare

    def _measure_unread(self, leaving: int = 0) -> None:
        """Measure the arrays that were left unread, except the latest `leaving`."""
        while len(self._unread) > leaving:
            _, array = next(iter(self._unread.values()))
            self._was_read(array, self._measure(array))

    def _was_read(self, array: Array, slot: int) -> None:
        """Give an unread array the slot in which a kernel has measured it."""
        if id(array) in self._unread:
            self._entries[self._unread.pop(id(array))[0]] = slot
            self._remember(array, slot)

    def _slot_of(self, array: Any) -> int | None:
        known = self._measured.get(id(array))
        return known.slot if known is not None and known() is array else None

    def _remember(self, array: Array, slot: int) -> None:
        known = self._measured[id(array)] = _Measured(array, self._expired.append)
        known.slot, known.nbytes = slot, array.nbytes
        self._memory += known.nbytes

    def _live_bytes(self) -> int:
        while self._expired:
            self._memory -= self._expired.pop().nbytes
        return self._memory + sum(array.nbytes for _, array in self._unread.values())

    def _end_pass(self, forward_layer: str) -> None:
        self._passes.append((forward_layer, self._clock(), self._live_bytes()))

    # Reading

    def read(self, number: int) -> Recorded:
        """Wait for the device. `number` is that of this evaluation in the trace."""
        self.flush()
        self._end_pass("")
        # Do as much as possible before the wait, while the device is still busy.
        entries = np.array(self._entries, np.int64).reshape(-1, 4)
        entries = entries[entries[:, 1] != _UNREAD]
        layers, *columns = zip(*self._passes, strict=True)
        clocks, memory = np.array(columns)
        order = np.argsort(self._ranks(layers)[entries[:, 3]], kind="stable")
        rows = np.zeros(len(entries), ROW)
        rows["label"], slots, rows["size"], passes = entries[order].T
        rows["iteration"], rows["memory"] = self.evaluation.iteration, memory[passes]
        rows["evaluation"] = number

        @functools.cache
        def filled() -> np.ndarray:
            merged = np.empty((max(map(len, tables.values())) * _DEVICES, 6))
            for gpu, table in tables.items():
                merged[int(gpu) :: _DEVICES][: len(table)] = table
            rows["time"] = np.diff(merged[clocks, -1])[passes - 1]
            return fill_statistics(rows, merged.take(slots, axis=0))

        tables = {gpu: collector.read() for gpu, collector in self._collectors.items()}
        non_finite = any(np.count_nonzero(table[:, _NONFINITE]) for table in tables.values())
        return Recorded(len(rows), not non_finite, filled)

    def _ranks(self, layers: Sequence[str]) -> np.ndarray:
        """Each pass's position without fusion. A fused group runs where its last layer would."""
        if not self._fused:
            return np.arange(len(layers))
        names = self.evaluation.net.layers.keys()
        rank = {names[k]: position for position, k in enumerate(self.evaluation.layer_order)}
        return np.array([rank.get(layer, len(rank)) for layer in layers])
