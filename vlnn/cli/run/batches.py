"""Grouping images into batches, and evaluating each batch whole or in tiles."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from vlnn.base.errors import ArgumentError, Error, GraphError, ShapeError
from vlnn.cli.run.inputs import Item, pixels_of
from vlnn.cuda.array import gather
from vlnn.dagnn import BatchNorm, DagNN
from vlnn.dagnn.analysis import var_sizes
from vlnn.dagnn.arrays import moved
from vlnn.dagnn.inference import Inference
from vlnn.dagnn.records import Connection
from vlnn.footprint.memory import predict_memory
from vlnn.footprint.tiling import eval_tiled, memory_budget
from vlnn.ops.bnorm import are_learnt
from vlnn.ops.shapes import four

Sizes = tuple[tuple[str, tuple[int, ...]], ...]  # each input's name and size, hashable


def _uses_batch_statistics(net: DagNN, layer: Connection) -> bool:
    if not isinstance(layer.block, BatchNorm) or net.mode == "test":
        return False
    moments = net.params[layer.params[2]].value if len(layer.params) > 2 else None
    return net.mode == "normal" or moments is None or not are_learnt(gather(moments))


class Evaluator:
    """Computes variables for images of one size: at once if they fit in memory, else in tiles."""

    def __init__(
        self, net: DagNN, image: str, needed: Inference, memory: int | None, tile: int | None
    ) -> None:
        self._net, self._image, self._needed, self._tile = net, image, needed, tile
        self._is_capped = memory is not None
        self._memory = memory_budget(net, memory)
        self._batch_statistics = [
            layer for layer in needed.layers if _uses_batch_statistics(net, layer)
        ]
        if tile and (self._batch_statistics or net.mode == "normal"):
            raise ArgumentError("--tile needs stored moments: a tile's are not the image's")
        self.progress: Callable[[int, int], None] | None = None
        self._fits = functools.cache(self._predicted_to_fit)

    def can_join(self, batch: list[Item], item: Item, most: int) -> bool:
        """Whether `item` can join. Only with --mode normal may a batch's images interact."""
        shape = item.pixels.shape
        is_alone = item.error or item.others or (self._batch_statistics and self._net.mode is None)
        if is_alone or batch[0].pixels.shape != shape:
            return False
        return any(self._fits(((self._image, (*shape, n)),)) for n in (most, len(batch) + 1))

    def _predicted_to_fit(self, sizes: Sizes) -> bool:
        if self._tile:
            return False
        try:
            peak = predict_memory(self._net, dict(sizes), outputs=self._needed.outputs)
        except Error:
            return dict(sizes)[self._image][3] == 1  # evaluating one image reports the error
        return peak <= self._memory

    def __call__(self, items: list[Item]) -> dict[str, np.ndarray]:
        """H x W x C x N, where N is the number of items, or that of a single item's regions."""
        inputs = {self._image: pixels_of(items), **items[0].others}
        sizes = {name: four(x.shape) for name, x in inputs.items()}
        self._check_statistics(sizes)
        values = self._whole(inputs) if self._fits(tuple(sizes.items())) else self._tiled(inputs)
        values = {name: y.reshape(four(y.shape)) for name, y in values.items()}
        for name, y in values.items():
            if y.shape[3] != len(items) > 1:
                raise ShapeError(f"{name!r} does not hold one result for each image")
        return values

    def _check_statistics(self, inputs: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse batch normalisation of one value, which gives every image the same result."""
        if not self._batch_statistics:
            return
        sizes = var_sizes(self._net, inputs, self._needed.layers)
        for layer in self._batch_statistics:
            height, width, _, count = sizes[layer.inputs[0]]
            if math.prod((height, width, count)) == 1:
                raise ShapeError(
                    f"layer {layer.name!r} takes its moments from the batch, and gets one value a "
                    "channel. Give a larger --size, or several images with --mode normal"
                )

    def _whole(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        net, outputs = self._net, self._needed.outputs
        net.eval({name: moved(x, net.device) for name, x in inputs.items()}, outputs=outputs)
        values = {name: gather(net.vars[name].value) for name in outputs}
        # Not `net.reset()`: each batch normalisation would then read its moments back from the GPU.
        for var in net.vars:
            var.value = None
        for layer in self._needed.layers:
            if not isinstance(layer.block, BatchNorm):
                layer.block.reset()
        return values

    def _tiled(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        tiled = functools.partial(
            eval_tiled, tile=self._tile, memory=self._memory, progress=self.progress
        )
        # Without --tile or --memory, a network that cannot be tiled is tried whole.
        ignored = () if self._tile or self._is_capped else (GraphError, ShapeError, MemoryError)
        if not self._batch_statistics and self._net.mode != "normal":
            with contextlib.suppress(*ignored):
                return {name: tiled(self._net, inputs, name) for name in self._needed.outputs}
        return self._whole(inputs)


def batches(items: Iterable[Item], evaluator: Evaluator, most: int) -> Iterator[list[Item]]:
    """Consecutive images of one size, as many as fit in memory. A failed item comes alone."""
    batch: list[Item] = []
    for item in items:
        if batch and not (len(batch) < most and evaluator.can_join(batch, item, most)):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch
