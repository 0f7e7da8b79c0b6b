"""One pass over the training or the validation images."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from matlab_compat import Struct
from vlnn.base.errors import Error, GraphError
from vlnn.base.random import own_streams
from vlnn.base.settings import settings
from vlnn.cuda.runtime.device import synchronize
from vlnn.dagnn.arrays import drop_later
from vlnn.dagnn.executor.hooks import Batch, Stage, Update, hook_state, numbered
from vlnn.dagnn.records import Parameter, forget_derivatives, replace_values
from vlnn.train import divergence, statistics
from vlnn.train.batches import RankBatch, SubBatch
from vlnn.train.mistakes import LabelCheck
from vlnn.train.model import Model
from vlnn.train.moments import MomentWeights
from vlnn.train.optimizer import Optimizer, first_users
from vlnn.train.ranks import Ranks
from vlnn.train.report import brief

# Reading statistics synchronises. Doing it by count, not by time, keeps their rounding repeatable.
_GPU_BATCHES_PER_READING = 10


@dataclass
class Phase:
    """A validation pass, whose errors name the last training iteration."""

    model: Model
    labels: LabelCheck
    epoch: int
    iteration: int

    def run(self, batches: Sequence[RankBatch], fetched: Iterator[Any], bar: Any) -> Struct:
        """Go through the batches, and return this rank's statistics."""
        is_async = self.model.graph.device == "gpu" and not self.model.needs_every_batch
        stride = _GPU_BATCHES_PER_READING if is_async else 1
        stats, images, started = statistics.blank(), 0, perf_counter()
        for count, batch in enumerate(batches, 1):
            self._process(batch, fetched)
            images += sum(len(sub_batch.indices) for sub_batch in batch.sub_batches)
            if images and (count % stride == 0 or count == len(batches)):
                stats = self.model.statistics(
                    Struct(stats, num=images, time=perf_counter() - started)
                )
                self.labels.read()
                if not self._may_continue(stats):
                    break
                if not bar.disable:
                    bar.set_postfix_str(brief(statistics.plain(stats)), refresh=False)
            bar.update()
        synchronize()
        return statistics.plain(Struct(stats, time=perf_counter() - started if batches else 0.0))

    def _stage(self) -> Stage:
        return Stage("val", self.epoch, None)

    def _may_continue(self, stats: Struct) -> bool:
        return True

    def _evaluated(self, sub_batch: SubBatch) -> None:
        self.labels.note(self.model)

    def _process(self, batch: RankBatch, fetched: Iterator[Any]) -> None:
        with self._locating_errors(batch, "validating after"):
            self._evaluate(batch, fetched)

    def _evaluate(self, batch: RankBatch, fetched: Iterator[Any]) -> None:
        with numbered(self.iteration, self._stage()):
            for k, sub_batch in enumerate(batch.sub_batches):
                inputs = next(fetched)
                with own_streams(sub_batch.evaluating):
                    self.model.evaluate(inputs, accumulate=k > 0)
                self._evaluated(sub_batch)

    @contextlib.contextmanager
    def _locating_errors(self, batch: RankBatch, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, Error):
                error.iteration = error.iteration or self.iteration or None
                error.phase = self._stage().phase
            if not isinstance(error, Error) or error.iteration == self.iteration:
                images = ", ".join(map(str, batch.indices[:8])) + ", ..." * (len(batch.indices) > 8)
                error.add_note(
                    f"vlnn was {doing} iteration {self.iteration}, in epoch {self.epoch}, "
                    f"with the images {images}."
                )
            raise


@dataclass
class TrainingPhase(Phase):
    """A training pass. Each batch updates all the parameters, or none if anything goes wrong."""

    optimizer: Optimizer
    ranks: Ranks
    learning: list[Parameter]
    keeps_updates: bool = False
    last_updates: list[Update] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._layer_of = first_users(self.model.graph)
        self._moments = MomentWeights(self.model, self.learning)
        self._on_gpu = self.model.graph.device == "gpu"

    def _stage(self) -> Stage:
        return Stage("train", self.epoch, self.optimizer.learning_rate)

    def _may_continue(self, stats: Struct) -> bool:
        """False once a GPU's parameters are not finite. MPI ranks check derivatives instead."""
        if not self._on_gpu or self.ranks.size > 1 or statistics.is_finite(statistics.plain(stats)):
            return True
        return all(divergence.is_finite(param.value) for param in self.learning)

    def _evaluated(self, sub_batch: SubBatch) -> None:
        super()._evaluated(sub_batch)
        self._moments.count(len(sub_batch.indices))

    def _process(self, batch: RankBatch, fetched: Iterator[Any]) -> None:
        self.iteration += 1
        divisor = batch.parts if settings().losses == "mean" else len(batch.indices)
        hooks = hook_state(self.model.net).hooks()
        described = any(hook.reads_solver for hook in hooks)
        solver = self.optimizer.describe(self.learning, divisor) if described else {}
        event = Batch(self.iteration, self.epoch, batch.indices, solver)
        try:
            with self._locating_errors(batch, "training"):
                for hook in hooks:
                    hook.begin_batch(event)
                forget_derivatives(self.learning)
                self._evaluate(batch, fetched)
                self._moments.correct()
                non_finite = self.ranks.add_derivatives(self.learning)
                updates, states = self._propose(divisor)
                apply = self._applier(updates, states)
                for hook in hooks:
                    hook.before_updates(event, updates)
                self._check(updates, non_finite)
        except BaseException as error:
            for hook in hooks:
                hook.batch_failure(event, error)
            raise
        apply()

    def _propose(self, divisor: int) -> tuple[list[Update], dict[str, Any]]:
        updates, states = self.optimizer.propose(self.learning, self._layer_of, divisor)
        if self.learning and not updates:
            raise GraphError("the loss depends on none of the parameters that have a learning rate")
        return updates, states

    def _check(self, updates: list[Update], non_finite: list[Parameter]) -> None:
        if non_finite:
            found = (
                f"rank {self.ranks.rank} computed a NaN or an infinity in the derivative of {{}}"
            )
            named = [(param.name, param.der) for param in non_finite]
        else:
            found = "the update would put a NaN or an infinity into parameter {}"
            named = [] if self._on_gpu else [(one.param, one.after) for one in updates]
        divergence.check_finite(named, f"{found}. {divergence.ADVICE}")

    def _applier(self, updates: list[Update], states: dict[str, Any]) -> Callable[[], None]:
        """Does what it can at once, since the GPU is idle after a debugger's check."""
        stale = [*self.optimizer.states.values(), *[update.before for update in updates]]
        params = self.model.graph.params.among([update.param for update in updates])
        values = [update.after for update in updates]

        def apply() -> None:
            drop_later(stale)
            replace_values(params, values)
            self.optimizer.states.update(states)
            self.model.store()
            if self.keeps_updates:
                self.last_updates = updates

        return apply
