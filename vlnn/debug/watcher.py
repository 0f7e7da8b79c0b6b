"""The hook behind a `Debugger`: it records each evaluation, checks it, and captures a failure."""

import bdb
import contextlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vlnn.base.backend import Array
from vlnn.base.errors import (
    Error,
    LabelError,
    LaunchError,
    NonFiniteError,
    OutOfMemoryError,
    replay_hint,
)
from vlnn.base.settings import settings
from vlnn.base.site import current
from vlnn.cuda.replay.recorder import call_eagerly
from vlnn.dagnn.executor.evaluator import Evaluation
from vlnn.dagnn.executor.hooks import Batch, Hook, Update, current_stage
from vlnn.dagnn.executor.speculation import Speculation
from vlnn.dagnn.step import Step
from vlnn.debug import nonfinite
from vlnn.debug.breakpoints import Breakpoint
from vlnn.debug.capture.snapshot import Snapshot, Snapshotter
from vlnn.debug.checks.gradients import CustomGradients
from vlnn.debug.checks.meta import recorded_levels
from vlnn.debug.history import History
from vlnn.debug.readings import ROW
from vlnn.debug.tables import EVALUATION, MEASUREMENT, PHASES, Tables
from vlnn.debug.trace.probe import Probe, ProbeSeries
from vlnn.debug.trace.recorder import Recorded, Recorder

_ROWS_TO_PUT_OFF = 300  # with more, the GPU is not kept idle while they are written and analysed
_NO_MEASUREMENTS, _NO_ROWS = np.empty(0, MEASUREMENT), np.empty(0, ROW)
_ROWS_IN_A_CAPTURE = 20_000
_NOT_CAUSED_BY_NAN = (LabelError, LaunchError, OutOfMemoryError)  # or the error says so itself


@dataclass
class _Run:
    recorder: Recorder
    snapshot: Snapshot | None
    phase: str
    epoch: int
    learning_rate: float
    images: int
    gradients: CustomGradients | None
    measurements: list[np.ndarray] = field(default_factory=list)


class Watcher(Hook):
    """checks: whether to check custom layers' gradients, and to read `meta`."""

    def __init__(
        self, captures: Path | None, catch: bool, ignore: Collection[str], checks: bool = True
    ) -> None:
        self.breakpoints: list[Breakpoint] = []
        self.captured: list[Path] = []
        self.history = History()
        self._catch, self._ignore, self._checks = catch, ignore, checks
        self._snapshotter = None if captures is None else Snapshotter(captures, catch, ignore)
        self.reads_solver = captures is not None
        self._labels = self.history.labels
        self._speculations = defaultdict[Any, Speculation](Speculation)
        self._probes = {phase: ProbeSeries() for phase in PHASES}
        self._checked: set[str] = set()  # the custom layers whose gradients were
        self._running: list[_Run] = []  # a breakpoint or `steps` can nest evaluations
        self._pending: _Run | None = None
        self._snapshot: Snapshot | None = None  # the latest
        self._batch: Batch | None = None
        self._learning_rate = math.nan  # the trainer's latest
        self._good: dict[str, Array] = {}  # the parameters of the last clean evaluation
        self._spare: dict[str, Array] = {}  # older copies, whose memory is reused
        self._good_iteration = 0

    def close(self, error: BaseException | None) -> None:
        """Stop watching. A GPU fault that surfaced between evaluations is captured first."""
        try:
            if isinstance(error, LaunchError):
                self._capture(error, self._snapshot)
        finally:
            self._good, self._spare, self._snapshot = {}, {}, None
            self._speculations.clear()
            if self._snapshotter is not None:
                self._snapshotter.close()
            self.history.close()

    def open_prompt(self, step: Step) -> None:
        from vlnn.debug.prompt import enter_pdb  # pdb is slow to import

        enter_pdb(self.breakpoints, step)

    # Evaluations

    def begin(self, evaluation: Evaluation) -> None:
        is_later_sub_batch = self._pending is not None
        self._check_pending()
        phase, epoch, rate = current_stage() or (_own_phase(evaluation), 0, math.nan)
        self._learning_rate = rate = self._learning_rate if rate is None else rate
        probed = not is_later_sub_batch and self._probes[phase].is_due()
        probe = Probe(evaluation, self._labels) if probed else None
        spare = self._spare if evaluation.derOutputs and self._batch is None else None
        recorder = Recorder(evaluation, self._labels, self._speculations, self._good, spare, probe)
        if self._snapshotter is not None:
            self._snapshot = self._snapshotter.take(evaluation, self._batch)
        if not any(stop._may_stop_in(evaluation.iteration, phase) for stop in self.breakpoints):
            evaluation.observer = recorder
        checks = self._checks and evaluation.derOutputs
        gradients = CustomGradients(evaluation, self._checked) if checks else None
        run = _Run(recorder, self._snapshot, phase, epoch, rate, _images_in(evaluation), gradients)
        self._running.append(run)

    def before_forward(self, step: Step) -> None:
        run = self._before_pass(step)
        run.recorder.before_forward(step)
        if run.gradients is not None and not step.node.stock:
            run.gradients.before_pass(step)

    def after_forward(self, step: Step) -> None:
        run = self._run_of(step)
        run.recorder.after_forward(step)
        self._visit(run, step, before=False)

    def before_backward(self, step: Step) -> None:
        run = self._before_pass(step)
        run.recorder.before_backward(step)
        if run.gradients is not None and not step.node.stock:
            run.gradients.before_backward(step)

    def after_backward(self, step: Step) -> None:
        run = self._run_of(step)
        run.recorder.after_backward(step)
        if run.gradients is not None:
            run.gradients.after_backward(step)
        self._visit(run, step, before=False)

    def end(self, evaluation: Evaluation) -> None:
        run = self._ended(evaluation)
        with self._capturing(run):
            run.recorder.end()
            if self._snapshotter is not None:
                self._snapshotter.finish()
            if run.gradients is not None:
                run.measurements += run.gradients.check(self._labels)
            if self._checks and not self.history.count:
                run.measurements += recorded_levels(evaluation, self._labels.listed)
            if self._batch is None:
                self._check(run)
            else:  # check it with the updates, to synchronise only once
                self._pending = run

    def failure(self, evaluation: Evaluation, error: BaseException) -> None:
        if not isinstance(error, Error) and current.site is not None:
            for name, value in current.site._asdict().items():
                vars(error).setdefault(name, value)
        self._handle_failure(self._ended(evaluation), error)

    def _run_of(self, step: Step) -> _Run:
        for run in self._running:
            if run.recorder.evaluation.step is step:
                break
        return run

    def _before_pass(self, step: Step) -> _Run:
        if self._snapshotter is not None and (step.node.foreign or self._snapshotter.is_behind):
            call_eagerly(self._snapshotter.advance, step.node.foreign)
        run = self._run_of(step)
        step.phase = run.phase
        self._visit(run, step, before=True)
        return run

    def _visit(self, run: _Run, step: Step, before: bool) -> None:
        for stop in list(self.breakpoints):  # a prompt may add one, for a later pass
            if stop._applies_to(step, before):
                run.recorder.flush()  # a callback may write into the arrays
                if self._snapshotter is not None:
                    self._snapshotter.finish()
                stop._visit(step)

    def _ended(self, evaluation: Evaluation) -> _Run:
        evaluation.observer = None  # a cycle would keep the parameters' copies alive
        evaluations = [run.recorder.evaluation for run in self._running]
        return self._running.pop(evaluations.index(evaluation))

    # A trainer's batches

    def begin_batch(self, batch: Batch) -> None:
        self._batch, self._good, self._spare = batch, {}, {}

    def before_updates(self, batch: Batch, updates: Sequence[Update]) -> None:
        run, self._pending, self._batch = self._pending, None, None
        if run is not None:  # None on a rank that got no images
            with self._capturing(run):
                run.recorder.note_updates(updates)
                self._check(run, updates)

    def batch_failure(self, batch: Batch, error: BaseException) -> None:
        run, self._pending, self._batch = self._pending, None, None
        if run is not None:
            self._handle_failure(run, error)

    # Checking for non-finite values

    def _check_pending(self) -> None:
        run, self._pending = self._pending, None
        if run is not None:
            with self._capturing(run):
                self._check(run)

    def _handle_failure(self, run: _Run, error: BaseException) -> None:
        """Capture `error`; or raise and capture an earlier NaN, which is the likelier cause."""
        if not isinstance(error, Exception) or isinstance(error, bdb.BdbQuit):
            return
        try:
            self._check(run, complete=False, catch=not isinstance(error, _NOT_CAUSED_BY_NAN))
        except NonFiniteError as cause:
            self._report(cause, run)
            raise cause from error
        except Exception:
            pass  # the GPU may have failed, and that must not hide the error
        self._report(error, run)

    def _check(
        self, run: _Run, updates: Sequence[Update] = (), complete: bool = True, catch: bool = True
    ) -> None:
        """Add a run's statistics to the trace, and raise for the first non-finite tensor."""
        recorder, labels = run.recorder, self._labels.listed
        recorded = self._add_to_history(run, bool(updates))
        rows = _NO_ROWS if recorded.all_finite else recorded.rows()
        faults = [
            row
            for row in rows.take(rows["nonfinite"].nonzero()[0])
            if (label := labels[row["label"]]).kind != "update" and label.tensor not in self._ignore
        ]
        if not (faults and catch and self._catch):
            if complete:
                self._spare = dict(self._good)
                self._good, self._good_iteration = recorder.copies, recorder.evaluation.iteration
            return
        error = nonfinite.explain(faults[0], rows, labels, recorder)
        if run.snapshot is not None and labels[faults[0]["label"]].kind == "updated":
            run.snapshot.ders = {update.param: update.der for update in updates}
        if self._good and any(labels[row["label"]].kind == "param" for row in faults):
            nonfinite.restore(recorder.params, self._good)
            note = f"The parameters are back as iteration {self._good_iteration} found them."
            error.args = (f"{error.args[0]}\n{note}",)
            if run.snapshot is not None:
                run.snapshot.good = self._good
        raise error

    def _add_to_history(self, run: _Run, from_trainer: bool) -> Recorded:
        """Wait for an evaluation's statistics, and return them."""
        recorder, history, number = run.recorder, self.history, self.history.count + 1
        history.catch_up()  # the evaluation before, while the GPU is busy with this one
        divisor = run.images if settings().losses == "sum" else 1
        stage = PHASES.index(run.phase), run.epoch, run.learning_rate
        facts = number, recorder.evaluation.iteration, *stage, run.images, divisor
        updated_in = self._good_iteration if self._good and not from_trainer else None
        recorded = recorder.read(number)
        probed = recorder.probe and recorder.probe.read()
        probes, images, found = self._probes[run.phase], run.images, run.measurements

        def tables() -> Tables:
            rows = recorded.rows()
            more = probes.measure(probed, int(rows["size"].sum()), images) if probed else []
            taken = np.concatenate([_NO_MEASUREMENTS, *found, *more])
            taken["evaluation"] = number
            own = rows if updated_in is None else self._with_updates_first(rows, updated_in)
            record = np.array([(*facts, len(own), len(taken))], EVALUATION)
            return Tables(self._labels.listed, own, record, taken)

        history.add(tables)
        if not recorder.on_gpu or recorded.length < _ROWS_TO_PUT_OFF:
            history.catch_up()
        return recorded

    def _with_updates_first(self, rows: np.ndarray, iteration: int) -> np.ndarray:
        """Move updates to the previous evaluation: a user's own loop shows them one late."""
        is_update = self._labels.are_updates()[rows["label"]]
        moved = np.flatnonzero(is_update & ((rows["norm"] > 0) | (rows["nonfinite"] > 0)))
        rows = rows.take(np.concatenate([moved, np.flatnonzero(~is_update)]))
        updates = rows[: len(moved)]
        updates["iteration"], updates["evaluation"] = iteration, updates["evaluation"] - 1
        updates["time"] = updates["memory"] = 0
        return rows

    # Capturing

    @contextlib.contextmanager
    def _capturing(self, run: _Run) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._report(error, run)
            raise

    def _report(self, error: Exception, run: _Run) -> None:
        if run.epoch:
            vars(error).setdefault("phase", run.phase)
        self.history.catch_up()  # a finding may explain the error, and is printed before it
        self._capture(error, run.snapshot)

    def _capture(self, error: Exception, snapshot: Snapshot | None) -> None:
        if self._snapshotter is None or snapshot is None or "capture" in vars(error):
            return
        vars(error)["capture"] = None  # one attempt is enough
        try:
            trace = self.history.trace(_ROWS_IN_A_CAPTURE)
            path = self._snapshotter.write_capture(snapshot, error, trace)
        except Exception as trouble:
            error.add_note(f"No capture could be written: {trouble}")
            return
        self.captured.append(path)
        vars(error)["capture"] = path
        if not isinstance(error, Error):
            error.add_note(replay_hint(path))


def _own_phase(evaluation: Evaluation) -> str:
    """The phase of an evaluation that no trainer made."""
    return "train" if evaluation.derOutputs else "test"


def _images_in(evaluation: Evaluation) -> int:
    """The batch size: the fourth dimension of the largest input."""
    shapes = [getattr(value, "shape", ()) for value in evaluation.inputs.values()]
    return math.prod(max(shapes, key=math.prod, default=())[3:])
