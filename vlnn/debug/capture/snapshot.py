"""Copies what a capture would need to the host, at the start of every evaluation."""

import contextlib
import dataclasses
import os
import platform
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from matlab_compat import Cell, FunctionHandle, Struct
from matlab_compat.atomic import drafting
from vlnn.base import random
from vlnn.base.backend import Array
from vlnn.base.errors import Error, GraphError
from vlnn.base.files import claim_name
from vlnn.base.settings import settings
from vlnn.base.version import VERSION
from vlnn.cuda.array import gather, gpuArray
from vlnn.cuda.runtime.device import gpu
from vlnn.dagnn import blocks, options, registry
from vlnn.dagnn.executor.evaluator import Evaluation
from vlnn.dagnn.executor.hooks import Batch
from vlnn.dagnn.layer import Layer
from vlnn.dagnn.traits import is_custom
from vlnn.debug.capture.capture import Capture, failure_of
from vlnn.debug.capture.encoding import HostArray, Verbatim, mapped
from vlnn.debug.capture.state import CapturedState, Wiring
from vlnn.debug.trace.trace import Trace
from vlnn.formats.custom import storable_fields, unsaved_options
from vlnn.simplenn.custom import Callables
from vlnn.simplenn.tidy import layers_of

if TYPE_CHECKING:
    from vlnn.cuda.array.host_mirror import HostMirror

_LARGEST_WORKING_STATE = 1 << 12  # elements; a larger attribute is taken to be a cache
_WEIGHT_FIELDS = ("weights", "filters", "biases", "momentum", "class")


@dataclass
class Snapshot:
    evaluation: Evaluation
    fields: dict[str, Any]  # of a `CapturedState`; GPU arrays are handles into the mirror
    uses_mirror: bool  # some of its arrays are in the `HostMirror`
    good: Mapping[str, Array] = field(default_factory=dict)  # if the parameters were not finite
    ders: Mapping[str, Array] = field(default_factory=dict)  # if the update failed


class Snapshotter:
    """Takes snapshots, and writes the one of a failed evaluation as a capture."""

    def __init__(self, folder: Path, catch: bool, ignore: Collection[str]) -> None:
        self._folder, self._catch, self._ignore = folder, catch, ignore
        self._mirror: HostMirror | None = None
        self._uses_mirror = False
        self._latest: weakref.ref[Snapshot] | None = None

    def take(self, evaluation: Evaluation, batch: Batch | None) -> Snapshot:
        self.finish()
        self._uses_mirror = False
        net = evaluation.net
        assigned = {var.name: var.raw_value for var in net.vars if var.is_assigned}
        own = {layer.name: layer.block for layer in net.layers if _has_state(layer.block)}
        custom = {name: block for name, block in own.items() if type(block) is not blocks.DropOut}
        reuses_masks = evaluation.forward_values is not None
        changing = {
            "inputs": assigned | dict(evaluation.inputs),
            "derOutputs": evaluation.derOutputs,
            "params": {param.name: param.raw_value for param in net.params},
            "states": {name: state_of(block) for name, block in custom.items()},
            "masks": {
                name: block.mask
                for name, block in own.items()
                if isinstance(block, blocks.DropOut) and (block.frozen or reuses_masks)
            },
            "batch": batch and batch._asdict(),
            "numpy_random": np.random.get_state(legacy=True) if custom else None,
        }
        fields = dict(mapped(changing, self._start_copy))
        fields |= {"random": tuple(random.get_state()), "settings": settings()}
        if self._mirror is not None and self._uses_mirror:
            self._mirror.start(overlap=settings().checks == "launch")
        snapshot = Snapshot(evaluation, fields, self._uses_mirror)
        self._latest = weakref.ref(snapshot)
        return snapshot

    @property
    def is_behind(self) -> bool:
        return self._mirror is not None and self._mirror.is_behind

    def advance(self, all_the_way: bool) -> None:
        """Continue the copies at each pass. They must finish before a user's code runs."""
        if self._mirror is not None:
            self._mirror.finish() if all_the_way else self._mirror.advance()

    def finish(self) -> None:
        self.advance(all_the_way=True)

    def close(self) -> None:
        if self._mirror is not None:
            self._mirror.close()
            self._mirror = None

    def _start_copy(self, value: Any) -> Any:
        if not isinstance(value, gpuArray) or not value.size:
            return host_copy(value)
        if self._mirror is None:
            from vlnn.cuda.array.host_mirror import HostMirror  # needs the [cuda] extra

            self._mirror = HostMirror()
        self._uses_mirror = True
        return HostArray(self._mirror.add(value), True)

    def write_capture(self, snapshot: Snapshot, error: Exception, trace: Trace) -> Path:
        """Write the capture. This works without the GPU."""
        if snapshot.uses_mirror and (self._latest is None or self._latest() is not snapshot):
            raise GraphError("another evaluation began while this one was under way")
        with contextlib.suppress(Error):
            self.finish()
        captured = self._captured_state(snapshot)
        capture = Capture(failure_of(error, captured.iteration), captured, trace)
        self._folder.mkdir(parents=True, exist_ok=True)
        wanted = self._folder / f"iteration-{captured.iteration}.mat"
        with drafting(wanted) as draft:
            capture.save(draft)
            return draft.replace(claim_name(wanted))

    def _captured_state(self, snapshot: Snapshot) -> CapturedState:
        evaluation, net, mirror = snapshot.evaluation, snapshot.evaluation.net, self._mirror
        fields = snapshot.fields | {"settings": dataclasses.asdict(snapshot.fields["settings"])}
        fields = dict(mapped(fields, self._from_mirror))
        on_gpu = snapshot.uses_mirror or net.device == "gpu"
        later = {
            "good": snapshot.good,
            "ders": snapshot.ders,
            "meta": net.meta if evaluation.source is net else dict(evaluation.source).get("meta"),
            "traits": {p.name: [p.learningRate, p.weightDecay, p.trainMethod] for p in net.params},
            "simplenn": None if evaluation.source is net else _layers_without_weights(evaluation),
        }
        for name, state in dict.items(fields["states"]):
            if unsaved := _unsaved(net.layers[name].block):
                state[registry.UNSAVED] = ", ".join(unsaved)
        return CapturedState(
            layers=[_wiring(layer, layer.name in fields["states"]) for layer in net.layers],
            precious=[var.name for var in net.vars if var.precious],
            iteration=evaluation.iteration,
            mode=evaluation.mode,
            chosen_mode=evaluation.chosen_mode,
            conserveMemory=bool(net.conserveMemory),
            outputs=evaluation.outputs,
            wrt=evaluation.wrt,
            rank=evaluation.rank,
            catch=self._catch,
            ignore=sorted(self._ignore),
            device="gpu" if on_gpu else "cpu",
            machine=f"vlnn {VERSION} on {gpu().limits.name if on_gpu else platform.machine()}",
            whole=mirror is None or not snapshot.uses_mirror or mirror.is_whole,
            **mapped(later, host_copy),
            **fields,
        )

    def _from_mirror(self, value: Any) -> Any:
        if (
            isinstance(value, HostArray)
            and self._mirror
            and not isinstance(value.array, np.ndarray)
        ):
            return HostArray(self._mirror.read(value.array), True)
        return value


def _has_state(block: Layer) -> bool:
    """Whether the block's state may differ from one evaluation to the next."""
    return type(block) in (blocks.DropOut, Callables) or is_custom(block)


def host_copy(value: Any) -> Any:
    """A host copy of a leaf. None if it is not data, or is on a GPU that has failed."""
    if isinstance(value, gpuArray):
        try:
            return HostArray(gather(value), True)
        except Error:
            return None
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return HostArray(value.copy("K"), False)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return mapped(Cell(value.ravel("F"), (*value.shape, 1, 1)[: max(value.ndim, 2)]), host_copy)
    if isinstance(value, np.ndarray) or hasattr(value, "tocsc"):
        return Verbatim(value.copy()) if value.dtype.kind in "biufcU" else None
    if isinstance(value, complex | np.complexfloating):
        return Verbatim(value)
    if callable(value):
        return FunctionHandle(getattr(value, "__name__", type(value).__name__))
    if isinstance(value, np.str_ | os.PathLike):
        return str(os.fsdecode(value))
    return value if isinstance(value, np.generic | FunctionHandle) else None


def state_of(block: Layer) -> dict[str, Any]:
    """A custom block's options, and its small public attributes, such as counters."""
    if isinstance(block, Callables):
        layer = block.pass_state.layer or {}
        return {name: layer[name] for name in layer if name not in ("weights", "momentum")}
    working = {
        name: value
        for name, value in vars(block).items()
        if not name.startswith("_") and _is_small(value)
    }
    return working | {name: v for name, v in block.option_values().items() if options.is_data(v)}


def _unsaved(block: Layer) -> list[str]:
    """The options that a replay would lack. An error here must not prevent the capture."""
    with contextlib.suppress(Exception):
        return unsaved_options(block, storable_fields(block.save())) if is_custom(block) else []
    return []


def _is_small(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _LARGEST_WORKING_STATE and all(map(_is_small, value))
    if isinstance(value, np.ndarray | gpuArray):
        return value.size <= _LARGEST_WORKING_STATE
    return isinstance(value, str | int | float | np.generic)


def _wiring(layer: Any, has_state: bool) -> Wiring:
    fields = {} if has_state else mapped(layer.block.save(), host_copy)
    names = list(layer.inputs), list(layer.outputs), list(layer.params)
    return Wiring(layer.name, registry.type_name(layer.block), *names, fields)


def _layers_without_weights(evaluation: Evaluation) -> list[Struct]:
    """A SimpleNN's layers without their weights."""
    return [
        Struct({name: layer[name] for name in layer if name not in _WEIGHT_FIELDS})
        for layer in layers_of(evaluation.source)
    ]
