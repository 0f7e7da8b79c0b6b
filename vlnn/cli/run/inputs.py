"""Reading the network's inputs from the paths on the command line."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from matlab_compat import rgb2ycbcr
from matlab_compat.images.read import EXTENSIONS
from vlnn.base.errors import ArgumentError, Error, ModelFileError, ShapeError
from vlnn.cli.models import read_arrays
from vlnn.cuda.runtime.staging import staging_arrays
from vlnn.dagnn import DagNN, ROIPooling
from vlnn.dagnn.text import dims
from vlnn.images.folders import Search
from vlnn.images.preprocess import Preprocessing, as_image, stack

ARRAY_FILES = (".npy", ".npz", ".mat")
_FEWEST_HELD, _MOST_HELD, _PIXELS_HELD = 4, 256, 1 << 24  # in images that are read ahead

Source = Path | float


class Item(NamedTuple):
    """One image to run, with its other inputs. `Reader` fills the fields from `pixels` on."""

    file: Path
    name: Path  # within the folder that it was found in
    sources: Mapping[str, Source] = {}  # of the other inputs
    error: str = ""
    pixels: np.ndarray = np.empty(0)
    others: Mapping[str, np.ndarray] = {}
    stored: np.dtype = np.dtype(np.uint8)  # the type of the file's samples
    chroma: np.ndarray | None = None  # Cb and Cr from 0 to 1, if `pixels` is the luminance
    slot: tuple[np.ndarray, int] | None = None  # `pixels` is this image of this N x H x W x C array


def pixels_of(items: list[Item]) -> np.ndarray:
    """H x W x C x N. Images that were read side by side are not copied."""
    block, first = items[0].slot or (None, 0)
    if block is not None and all(
        item.slot and item.slot[0] is block and item.slot[1] == k
        for k, item in enumerate(items, first)
    ):
        return block[first : first + len(items)].transpose(1, 2, 3, 0)
    return stack([item.pixels for item in items])


def find_images(paths: Iterable[Path], search: Search) -> list[Item]:
    items = []
    for path in paths:
        if not path.is_dir():
            items.append(Item(path, Path(path.name)))
        elif files := list(search.files(path)):
            items += [Item(file, Path(*file.parts[len(path.parts) :])) for file in files]
        elif path not in search.failed:
            items.append(Item(path, path, error=f"the folder {str(path)!r} holds no images"))
    return items


def paired(items: list[Item], name: str, source: Source, search: Search) -> list[Item]:
    """Give each item the input `name`. In a folder, it is the file with the item's own name."""
    if not (isinstance(source, Path) and source.is_dir()):
        return [item._replace(sources={**item.sources, name: source}) for item in items]
    by_stem = defaultdict(list)
    for file in search.files(source, EXTENSIONS + ARRAY_FILES):
        by_stem[file.relative_to(source).with_suffix("")].append(file)
    for stem in by_stem.keys() - {item.name.with_suffix("") for item in items if not item.error}:
        search.skipped |= dict.fromkeys(by_stem[stem], "no image has its name")

    def pair(item: Item) -> Item:
        files = by_stem[stem := item.name.with_suffix("")]
        files = [file for file in files if file.name == item.name.name] or files
        if len(files) == 1:
            return item._replace(sources={**item.sources, name: files[0]})
        found = f"{len(files)} files are named {source / stem}.*"
        return item._replace(error=f"{item.file}: {found}, and the input {name!r} needs one")

    return [item if item.error else pair(item) for item in items]


class Reader:
    """Reads an item's files. With `luminance`, a colour image is split into Y and its chroma."""

    def __init__(
        self, net: DagNN, image: str, steps: Mapping[str, Preprocessing], luminance: bool
    ) -> None:
        self._steps, self._image_steps, self._luminance = steps, steps[image], luminance
        self._device = net.device
        pools = (layer for layer in net.layers if isinstance(layer.block, ROIPooling))
        self._regions = {name for layer in pools for name in layer.inputs[1:]}

    def read_all(self, items: list[Item], batch: int) -> Generator[Item, None, None]:
        """The items in order, with their values or an error. Reading runs ahead on threads."""
        from vlnn.cpu.threads import thread_count

        size = self._image_steps.size if len(self._steps) == 1 else ()
        held = _PIXELS_HELD // math.prod(size) if size else 0  # else any image may be huge
        held = min(max(held, _FEWEST_HELD), _MOST_HELD)
        threads = min(thread_count(), held)
        each = max(min(held, len(items)) // (4 * threads), 1)  # larger tasks take the GIL less
        pool, pending = ThreadPoolExecutor(threads), deque[Future[list[Item]]]()
        placed = self._with_slots(items, min(batch, held))
        try:
            while task := list(itertools.islice(placed, each)):
                pending.append(pool.submit(list, map(self._attempt, task)))
                if len(pending) * each > held:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _with_slots(self, items: list[Item], count: int) -> Iterator[Item]:
        """If the images all get one shape, each run of `count` is read into one array."""
        steps = self._image_steps
        is_fixed = steps.size and steps.channels and not (steps.shorter_side or self._luminance)
        if not is_fixed or count * math.prod(steps.size) > _PIXELS_HELD:
            yield from items
            return
        shape = min(count, len(items)), *steps.size, steps.channels or 0
        is_pinned = self._device == "gpu" and steps.dtype == np.float32
        pinned = staging_arrays(shape) if is_pinned else None
        for first in range(0, len(items), count):
            block = next(pinned) if pinned else np.empty(shape, steps.dtype)
            for k, item in enumerate(items[first : first + count]):
                yield item._replace(slot=(block, k))

    def _attempt(self, item: Item) -> Item:
        try:
            return item if item.error else self._read(item)
        except ModelFileError as error:
            return item._replace(error=str(error))
        except (Error, MemoryError) as error:
            return item._replace(error=f"{item.file}: {str(error) or 'out of memory'}")

    def _read(self, item: Item) -> Item:
        image, steps = as_image(item.file), self._image_steps
        others = {name: self._other(name, item.sources[name], image) for name in item.sources}
        item = item._replace(others=others, stored=image.dtype)
        if not (self._luminance and image.shape[2] == 3 and (image != image[:, :, :1]).any()):
            out = None if item.slot is None else item.slot[0][item.slot[1]]
            return item._replace(pixels=steps(image, out))
        white = steps.white or 1
        luma, chroma = np.split(rgb2ycbcr(steps.levels(image) / white), [1], axis=2)
        return item._replace(pixels=steps.centred(luma * white), chroma=chroma)

    def _other(self, name: str, source: Source, image: np.ndarray) -> np.ndarray:
        if not isinstance(source, Path):
            return np.full((1, 1), source, self._image_steps.dtype)
        if source.suffix.lower() not in ARRAY_FILES:
            return self._steps[name](source)
        arrays = read_arrays(source)
        if name not in arrays and len(arrays) != 1:
            raise ArgumentError(f"{source} holds {list(arrays)[:8]}, and none is named {name!r}")
        array = np.asarray(arrays.get(name, next(iter(arrays.values()))))
        if array.dtype.kind not in "biuf":
            raise ArgumentError(f"{source} does not hold numbers")
        array = array.astype(self._image_steps.dtype)
        return self._resized_regions(array, image) if name in self._regions else array

    def _resized_regions(self, regions: np.ndarray, image: np.ndarray) -> np.ndarray:
        """Scale regions, given in the file's pixels and counted from 1, as the image was scaled."""
        if regions.shape[:1] != (5,):
            raise ShapeError(
                f"regions are 5 x R, each [1; left; top; right; bottom]; got {dims(regions.shape)}"
            )
        regions = regions.reshape(5, -1, order="F")
        down, across = self._image_steps.scale(image.shape[:2])
        regions[1:] = (regions[1:] - 1) * np.array([[across], [down], [across], [down]]) + 1
        return regions
