"""Reporting and writing each image's results. An image that fails does not stop the others."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vlnn.base.errors import ArgumentError, Error, GraphError, UnknownLayerError
from vlnn.cli.run.batches import Evaluator
from vlnn.cli.run.inputs import Item
from vlnn.cli.run.maps import Renderer, ResidualError
from vlnn.cli.run.results import Archive, Folder, plain_name, top_classes

Record = dict[str, Any]
Outcome = tuple[list[Item], dict[str, np.ndarray]] | Record  # a batch's values, or a failure


def _failure(item: Item, error: Exception) -> Record:
    """The record of a failed image. An error that every image would meet is raised instead."""
    if _is_fatal(error):
        raise error
    cause = str(error) or "out of memory"
    if not isinstance(error, Error | OSError | MemoryError):
        cause = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    return {"file": str(item.file), "error": f"{item.file}: {cause}"}


def _is_fatal(error: Exception) -> bool:
    is_lost = getattr(error, "context_lost", False)
    return is_lost or isinstance(error, GraphError | UnknownLayerError | ResidualError)


def _check_finite(values: dict[str, np.ndarray]) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise ArgumentError(f"the result {name!r} holds NaN or infinity")


class Job:
    """Evaluates batches, and writes what --out and --save ask for."""

    def __init__(
        self,
        evaluator: Evaluator,
        renderers: Mapping[str, Renderer],
        classes: list[str],
        inputs: list[Path],
        args: argparse.Namespace,
    ) -> None:
        self.evaluator, self._renderers, self._classes = evaluator, renderers, classes
        self._args = args
        self._folder = args.out and Folder(args.out, inputs, args.force)
        self.archive = args.save and Archive(args.save, inputs, args.force)
        self.has_unused_maps = False

    def evaluate(self, items: list[Item]) -> list[Outcome]:
        """One outcome for the batch; or, if that fails, one for each item."""
        if items[0].error:
            return [{"file": str(items[0].file), "error": items[0].error}]
        try:
            return [(items, self.evaluator(items))]
        except Exception as error:  # a custom layer may raise anything
            if len(items) == 1 or _is_fatal(error):
                return [_failure(items[0], error)]
        return [outcome for item in items for outcome in self.evaluate([item])]

    def records(self, outcome: Outcome) -> Iterator[Record]:
        """One for each item: its results, or why it has none."""
        if isinstance(outcome, dict):
            yield outcome
            return
        # Each NumPy call waits for the GIL while readers run, so these cover the whole batch.
        items, batch = outcome
        is_finite = all(np.isfinite(y).all() for y in batch.values())
        tops = {
            name: top_classes(y[0, 0].T, self._classes, self._args.top)
            for name, y in batch.items()
            if y.shape == (1, 1, y.shape[2], len(items)) and not (self.archive and self._args.vars)
        }
        for k, item in enumerate(items):
            values = {name: y[..., k, None] if items[1:] else y for name, y in batch.items()}
            try:
                if not is_finite:
                    _check_finite(values)
                outputs = self._finish(item, values, {name: tops[name][k] for name in tops})
                yield {"file": str(item.file), "outputs": outputs}
            except (Error, OSError, MemoryError) as error:
                yield _failure(item, error)

    def _finish(self, item: Item, values: dict[str, np.ndarray], tops: Record) -> Record:
        if self.archive:
            self.archive.add(item.file, values)
        return {
            name: {"size": y.shape[:3], "top": tops[name]}
            if name in tops
            else self._output(item, name, y, f"-{plain_name(name)}" if len(values) > 1 else "")
            for name, y in values.items()
        }

    def _output(self, item: Item, name: str, y: np.ndarray, suffix: str) -> Record:
        is_single, is_map = y.shape[3] == 1, y.shape[:2] != (1, 1)
        record = {"size": y.shape[:3] if is_single else y.shape, "range": [y.min(), y.max()]}
        if not (is_single and is_map and self._folder):
            self.has_unused_maps |= not self.archive
            return record
        pictures = self._renderers[name](y[..., 0], item)
        if len(pictures) == 1:
            return record | {"image": str(self._folder.write(item.name, suffix, pictures[0]))}
        files = [
            self._folder.write(item.name, f"{suffix}-channel{k}", picture)
            for k, picture in enumerate(pictures, 1)
        ]
        return record | {"images": list(map(str, files))}
