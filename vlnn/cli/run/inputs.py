"""Reading the network's inputs from the paths on the command line."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from matlab_compat import rgb2ycbcr
from matlab_compat.images.read import EXTENSIONS
from vlnn.base.errors import ArgumentError, Error, ModelFileError, ShapeError
from vlnn.cli.models import read_arrays
from vlnn.dagnn import DagNN, ROIPooling
from vlnn.dagnn.text import dims
from vlnn.images.folders import Search
from vlnn.images.preprocess import Preprocessing, as_image, stack

ARRAY_FILES = (".npy", ".npz", ".mat")

Source = Path | float


class Item(NamedTuple):
    """One image to run, with its other inputs. Reading fills the fields from `pixels` on."""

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
        own = steps[image]
        self.dtype = own.dtype
        self.size = own.size if len(steps) == 1 else ()  # empty if an item may be of any size
        is_fixed = own.size and not (own.shorter_side or luminance)
        self.shape = (*own.size, own.channels) if is_fixed and own.channels else ()  # of `pixels`
        pools = (layer for layer in net.layers if isinstance(layer.block, ROIPooling))
        self._regions = {name for layer in pools for name in layer.inputs[1:]}

    def attempt(self, item: Item, out: np.ndarray | None = None) -> Item:
        """The item with its values, or with an error. `out` needs a `shape`."""
        try:
            return item if item.error else self._read(item, out)
        except ModelFileError as error:
            return item._replace(error=str(error))
        except (Error, MemoryError) as error:
            return item._replace(error=f"{item.file}: {str(error) or 'out of memory'}")

    def _read(self, item: Item, out: np.ndarray | None) -> Item:
        image, steps = as_image(item.file), self._image_steps
        others = {name: self._other(name, item.sources[name], image) for name in item.sources}
        item = item._replace(others=others, stored=image.dtype)
        if not (self._luminance and image.shape[2] == 3 and (image != image[:, :, :1]).any()):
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
