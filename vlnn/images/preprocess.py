"""Turning images into what a network expects, as its `meta.normalization` describes it."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from matlab_compat import imresize, rgb2gray
from vlnn.base.backend import Array
from vlnn.base.errors import ArgumentError, DataTypeError, ShapeError
from vlnn.cuda.array import gather, gpuArray
from vlnn.dagnn import DagNN
from vlnn.dagnn.inference import first_input, float_type
from vlnn.dagnn.meta import image_size
from vlnn.dagnn.text import dims
from vlnn.images import normalization
from vlnn.images.parallel import Reading
from vlnn.images.pixels import for_resampling, has_known_white, read_colours
from vlnn.images.resample import Step, imresize_and_crop
from vlnn.ops.options import choice, numbers, pair, positive
from vlnn.simplenn.chain import as_dagnn


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """The steps from an image to one input of a network, in the order of these fields."""

    dtype: np.dtype
    channels: int | None
    order: str = "rgb"
    white: float | None = None  # None if the model does not record it
    size: tuple[int, ...] = ()  # empty to keep each image's own
    shorter_side: float = 0  # in place of `size`, for a detector
    keep_aspect: bool = False
    crop: tuple[float, ...] = (1, 1)  # the fraction of the resized rows and columns that is kept
    interpolation: str = "bicubic"
    average: np.ndarray | None = None
    deviation: np.ndarray | None = None
    is_relative: bool = False  # whether those two are fractions of white
    residual: str | None = None  # how the result is combined with the input
    problem: str = ""  # why the model's steps cannot be read

    @classmethod
    def of(cls, net: DagNN, name: str, strict: bool = True) -> Self:
        """What the network asks for its input `name`.

        What cannot be read is refused; unless `strict`, the result only describes the problem.
        """
        blank = cls(float_type(net), normalization.channels_of(net, name))
        try:
            fields = normalization.read(net, name)
            white = fields.pop("white")
            return replace(blank, **fields).changed(white=white)
        except ArgumentError as error:
            if strict:
                raise type(error)(
                    f"the model's preprocessing cannot be read: {error}\n"
                    "Correct that field of net.meta.normalization. On the command line, --mean, "
                    "--std, --interpolation and --channel-order replace the model's."
                ) from None
            return replace(blank, size=image_size(net)[:2], problem=str(error))

    def changed(self, size: Any = None, crop: bool = True, white: float | None = None) -> Self:
        """With the options of `preprocess` applied."""
        changes: dict[str, Any] = {} if crop else {"keep_aspect": False, "crop": (1, 1)}
        if size is not None:
            original = isinstance(size, str) and choice(size, "size", ["original"])
            changes["size"] = () if original else pair(numbers(size, "size"), "size")
            changes["shorter_side"] = 0
        if white is not None:
            changes |= self._with_white(positive(white, "white"))
        return replace(self, **changes)

    def _with_white(self, white: float) -> dict[str, Any]:
        """The fields that change with `white`. A relative mean and deviation are scaled with it."""
        if self.average is None:
            return {"white": white}
        if self.is_relative:
            gain = white / (self.white or 1)
            deviation = None if self.deviation is None else self.deviation * gain
            return {"white": white, "average": self.average * gain, "deviation": deviation}
        if (mean := self.average.mean()) > white:
            raise ArgumentError(f"white cannot be {white:g}, since the model's mean is {mean:.4g}")
        return {"white": white}

    def __call__(self, source: Any, out: np.ndarray | None = None) -> np.ndarray:
        """One file or image, as H x W x C; in `out`, if that is given."""
        image = self.with_channels(as_image(source))
        return self.centred(self.reordered(self.levels(image)), out)

    def levels(self, image: np.ndarray) -> np.ndarray:
        """An H x W x C image, scaled to the network's range and resized."""
        image = for_resampling(self.checked(image), self.dtype, self.white or 1)
        return self._cached_resizer(image.shape, image.dtype)(image)

    def checked(self, image: np.ndarray) -> np.ndarray:
        """The image, unless it cannot be brought to the network's range."""
        if not has_known_white(image.dtype):
            self._check_range(float(image.min()), float(image.max()))
        elif self.white is None:
            raise ArgumentError(
                "the model does not record the range of its input. Give white=255, as most "
                "classifiers need, or white=1, as most restoration networks do; or record it in "
                "net.meta.normalization.white"
            )
        return image

    def reordered(self, image: np.ndarray) -> np.ndarray:
        """From RGB to the network's order of channels, or back."""
        return image[:, :, ::-1] if self.order == "bgr" and image.shape[2] == 3 else image

    def centred(self, levels: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Subtract the mean, and divide by the deviation."""
        for operation, statistic in self._cached_centring(levels.shape):
            levels = operation(levels, statistic, out=out)
        if out is None or out is levels:
            return levels
        out[...] = levels
        return out

    def _centring(self, shape: tuple[int, ...]) -> list[tuple[np.ufunc, np.ndarray]]:
        steps: list[tuple[np.ufunc, np.ndarray]] = []
        for statistic, operation in (self.average, np.subtract), (self.deviation, np.divide):
            if statistic is not None:
                fitted = self.fitted(statistic, shape)
                if fitted.shape[1] == 1:  # NumPy is slow to broadcast a row of 3 channels
                    fitted = fitted.repeat(shape[1], axis=1)
                steps.append((operation, fitted))
        return steps

    # Most images of a folder share a few shapes, and preparing for one holds the GIL.

    @functools.cached_property
    def _cached_centring(self) -> Callable[..., list[tuple[np.ufunc, np.ndarray]]]:
        return functools.lru_cache(1)(self._centring)

    @functools.cached_property
    def _cached_resizer(self) -> Callable[..., Step]:
        return functools.lru_cache(256)(self._resizer)

    def uncentred(self, values: np.ndarray) -> np.ndarray:
        if self.deviation is not None:
            values = values * self.fitted(self.deviation, values.shape)
        if self.average is not None:
            values = values + self.fitted(self.average, values.shape)
        return values

    def fitted(self, statistic: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The mean or deviation, resized for an image or a batch of this shape."""
        if statistic.shape[2] not in (1, shape[2]):
            raise ShapeError(
                f"the image has {shape[2]} channel(s), and the network's mean or deviation has "
                f"{statistic.shape[2]}"
            )
        statistic = statistic.astype(self.dtype, copy=False)
        fits = statistic.shape[:2] in ((1, 1), shape[:2])
        statistic = statistic if fits else imresize(statistic, shape[:2])
        return statistic[..., None] if len(shape) == 4 else statistic

    def with_channels(self, image: np.ndarray) -> np.ndarray:
        given = image.shape[2]
        if self.channels in (1, 3) and given in (2, 4):
            return self.with_channels(image[:, :, :-1])  # the last one is alpha
        if (given, self.channels) == (3, 1):
            return np.atleast_3d(rgb2gray(image if image.dtype.kind == "u" else image * 1.0))
        if (given, self.channels) == (1, 3):
            return image.repeat(3, axis=2)
        if self.channels not in (None, given):
            raise ShapeError(f"the image has {given} channel(s); the network takes {self.channels}")
        return image

    def _check_range(self, darkest: float, brightest: float) -> None:
        """Floats are never scaled, so those that are plainly in the other range are refused."""
        if self.white is None:
            return
        if self.white >= 100 and darkest > -0.5 and 0 < brightest < 1.5:
            remedy = f"Multiply it by {self.white:g}"
        elif self.white <= 2 and brightest > 8:
            remedy = "Divide it by its white"
        else:
            return
        raise ArgumentError(
            f"the image runs from {darkest:.4g} to {brightest:.4g}, but the network takes 0 to "
            f"{self.white:g}. {remedy}, or pass it as uint8 or uint16"
        )

    def _uncropped_size(self) -> list[int]:
        return [math.floor(self.size[axis] / self.crop[axis] + 0.5) for axis in (0, 1)]

    def scale(self, sides: tuple[int, ...]) -> tuple[float, float]:
        """The factors by which the height and width of an image are resized."""
        if self.shorter_side:
            return (self.shorter_side / min(sides),) * 2
        if self.size in ((), sides):
            return 1, 1
        rows, columns = self._uncropped_size()
        down, across = rows / sides[0], columns / sides[1]
        return (max(down, across),) * 2 if self.keep_aspect else (down, across)

    def _resizer(self, shape: tuple[int, ...], stored: np.dtype) -> Step:
        dtype, method, sides = self.dtype, self.interpolation, shape[:2]
        if self.shorter_side:
            factor = self.scale(sides)[0]
            return lambda x: imresize(
                x.astype(dtype, copy=False), factor, method, antialiasing=False
            )
        if self.size in ((), sides):
            return lambda x: x.astype(dtype, copy=False)
        whole = [
            math.floor(f * side + 0.5) for f, side in zip(self.scale(sides), sides, strict=True)
        ]
        return imresize_and_crop(shape, stored, whole, self.size, method, dtype)

    def is_per_pixel(self) -> bool:
        statistics = (self.average, self.deviation)
        return any(one is not None and one.shape[:2] != (1, 1) for one in statistics)

    def pixel_format(self) -> str:
        """The channels and their range, in words."""
        channels = {1: "grey", 3: self.order.upper(), None: f"grey or {self.order.upper()}"}
        levels = f"0 to {self.white:g}" if self.white else "range not recorded (0 to 255? 0 to 1?)"
        return f"{channels.get(self.channels, f'{self.channels} channels')}, {levels}"

    def describe(self, centring: bool = True) -> list[str]:
        """The steps in words, with or without the mean and deviation."""
        if self.problem:
            return [f"cannot be read: {self.problem}"]
        steps = []
        if self.shorter_side:
            manner = f"{self.interpolation}, no antialiasing"
            steps.append(f"resize the shorter side to {self.shorter_side:.5g} ({manner})")
        if self.size:
            manner = "keeping the aspect ratio" if self.keep_aspect else "stretching"
            steps.append(
                f"resize to {dims(self._uncropped_size())} ({self.interpolation}, {manner})"
            )
            if self.keep_aspect or min(self.crop) < 1:
                steps.append(f"crop the central {dims(self.size)}")
        statistics = {"subtract": self.average, "divide by": self.deviation} if centring else {}
        for verb, statistic in statistics.items():
            if statistic is not None and statistic.shape[:2] == (1, 1):
                steps.append(f"{verb} [{' '.join(f'{n:.5g}' for n in statistic.flat)}]")
            elif statistic is not None:
                steps.append(f"{verb} a {dims(statistic.shape)} image, mean {statistic.mean():.5g}")
        return steps


def _from_pillow(image: Any) -> Any:
    """Apply the EXIF orientation and convert to RGB, as reading the image's file would."""
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    is_encoded = image.mode in ("P", "PA", "CMYK", "YCbCr", "HSV", "LAB")
    return image.convert("RGB") if is_encoded else image


def as_image(source: Any) -> np.ndarray:
    """A file, a Pillow image or an array, as H x W x C in its own type."""
    if isinstance(source, str | os.PathLike):
        source = read_colours(source)
    elif hasattr(source, "getexif"):
        source = _from_pillow(source)
    image = source if type(source) is np.ndarray else np.asarray(gather(source))
    if image.dtype.kind not in "biuf":
        raise DataTypeError(f"an image is a file name or an array of numbers; got {source!r:.80}")
    if image.ndim == 3 and image.size:
        return image
    if image.ndim < 2 or not image.size or math.prod(image.shape[3:]) != 1:
        raise ShapeError(f"an image is H x W or H x W x C; got shape {image.shape}")
    return image.reshape((*image.shape, 1)[:3])


def stack(images: Sequence[np.ndarray]) -> np.ndarray:
    """H x W x C x N, with channels innermost."""
    if len(shapes := list(dict.fromkeys(image.shape for image in images))) > 1:
        raise ShapeError(
            f"images of {dims(shapes[0])} and of {dims(shapes[1])} cannot share a batch: "
            "give size=, or preprocess them one at a time"
        )
    batch = np.empty((len(images), *shapes[0]), images[0].dtype)
    return np.stack(images, out=batch).transpose(1, 2, 3, 0)


def preprocess(
    net: Any,
    images: Any,
    *,
    size: Any = None,
    crop: bool = True,
    white: float | None = None,
    input: str | None = None,
) -> Array:
    """Resize, crop and centre images as `net.meta.normalization` says.

    `images` is a file name, an array or a Pillow image, which gives H x W x C; or a list of those
    or a 4-D array, which gives H x W x C x N. The result has the network's type and device.

    size: [H, W] in place of `imageSize`, or "original" to resize nothing.
    crop: False stretches the whole image to the size, as MatConvNet's quick start does.
    white: what white becomes in 1-, 8- and 16-bit images. It is needed unless the model records it,
        or a mean that tells it. Floats are never scaled.
    input: the variable that the images are for; by default the first input.
    """
    dag = as_dagnn(net)
    name = dag.vars[input or first_input(dag)].name
    steps = Preprocessing.of(dag, name).changed(size, crop, white)
    if getattr(images, "ndim", 0) == 4:
        images = list(np.moveaxis(gather(images), 3, 0))
    elif isinstance(images, np.ndarray) and images.dtype.kind in "OU":
        images = list(images.flat)
    if not isinstance(images, list | tuple | Iterator):
        result = steps(images)
    elif prepared := Reading(steps, list(images)).results():
        result = stack(prepared)
    else:
        raise ArgumentError("preprocess was given no images")
    return gpuArray(result) if dag.device == "gpu" else result
