"""For `vlnn run`: the top classes, the folder of images and the file of variables."""

import colorsys
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import matlab_compat
from matlab_compat.atomic import replacing
from matlab_compat.images.read import EXTENSIONS
from vlnn.base.errors import ArgumentError, ModelFileError
from vlnn.cli.models import refuse_to_overwrite
from vlnn.formats import write_variables
from vlnn.formats.fields import identifier

_LONGEST_NAME = 48  # of the 63 that MATLAB allows, which leaves room for a number
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # as a step of hue, it keeps any number of labels apart


def top_classes(scores: np.ndarray, names: Sequence[str], count: int) -> list[dict[str, Any]]:
    """Classes count from 1, as labels do. Names apply only if there is one for each score."""
    named = len(names) == len(scores)
    return [
        {"class": k + 1, "name": names[k] if named else "", "score": scores[k]}
        for k in np.argsort(-scores, kind="stable")[:count].tolist()
    ]


def _numbered(name: str, separator: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}{separator}{k}" for k in itertools.count(2)))


class Folder:
    """Writes PNG files that never replace an input or each other, and others only if `force`."""

    def __init__(self, path: Path, inputs: Sequence[Path], force: bool) -> None:
        if path.exists() and not path.is_dir():
            raise ArgumentError(f"--out needs a folder, and {str(path)!r} is a file")
        if path.suffix.lower() in EXTENSIONS and not path.exists():
            raise ArgumentError(
                f"--out names a folder, in which each image keeps its own name; got {str(path)!r}"
            )
        self._path, self._force = path, force
        self._taken = set(map(self._key, inputs))

    @staticmethod
    def _key(path: Path) -> str:
        return str(path.resolve()).casefold()  # many file systems ignore case

    def _write(self, source: Path, variable: str, *image: np.ndarray) -> Path:
        stem = f"{source.stem}-{identifier(variable, _LONGEST_NAME)}" if variable else source.stem
        for name in _numbered(stem, "-"):
            path = self._path / source.parent / f"{name}.png"
            if self._key(path) not in self._taken and (self._force or not path.exists()):
                break
        self._taken.add(self._key(path))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            matlab_compat.imwrite(*image, path)
        except OSError as error:
            raise ModelFileError(str(error)) from error
        return path

    def write_image(self, source: Path, variable: str, levels: np.ndarray) -> Path:
        return self._write(source, variable, levels)

    def write_labels(self, source: Path, variable: str, labels: np.ndarray, count: int) -> Path:
        """The pixels hold the labels, from 0, and a palette colours them."""
        if count > 256:
            return self._write(source, variable, labels.astype(np.uint16))
        colours = [colorsys.hsv_to_rgb(k * _GOLDEN_RATIO % 1, 0.7, k > 0) for k in range(count)]
        return self._write(source, variable, labels, np.array(colours))


class Archive:
    """Collects variables, and saves each as H x W x C x N, beside the list `files`."""

    def __init__(self, path: Path, inputs: Sequence[Path]) -> None:
        if path.suffix.lower() not in (".npz", ".mat"):
            raise ArgumentError(f"--save needs a .npz or .mat file; got {str(path)!r}")
        refuse_to_overwrite(path, inputs)
        self._path = path
        self._files: list[str] = []
        self._values: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, file: Path, values: dict[str, np.ndarray]) -> None:
        self._files.append(str(file).encode(errors="backslashreplace").decode())
        for name, value in values.items():
            self._values[name].append(value)

    def write(self) -> dict[str, str]:
        """Returns the name under which each variable was saved."""
        keys: dict[str, str] = {}
        contents: dict[str, Any] = {"files": self._files}
        for name, values in self._values.items():
            taken = {*contents, "file", "allow_pickle"}  # np.savez has parameters of these names
            candidates = _numbered(identifier(name, _LONGEST_NAME), "_")
            keys[name] = next(key for key in candidates if key not in taken)
            one_size = len({value.shape for value in values}) == 1
            contents[keys[name]] = np.stack(values, axis=3) if one_size else values
        if keys and self._path.suffix.lower() == ".mat":
            write_variables(self._path, contents)
        elif keys:
            with replacing(self._path) as draft, draft.open("wb") as file:
                np.savez(file, **_without_lists(contents))
        return keys


def _without_lists(contents: dict[str, Any]) -> dict[str, Any]:
    """An .npz file has no cells: values of several sizes become name/0, name/1 and so on."""
    flat = {}
    for key, value in contents.items():
        if key != "files" and isinstance(value, list):
            flat.update({f"{key}/{k}": one for k, one in enumerate(value)})
        else:
            flat[key] = value
    return flat
