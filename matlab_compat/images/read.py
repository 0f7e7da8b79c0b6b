"""imread. Pillow decodes; this module gives its results MATLAB's types and shapes."""

import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from matlab_compat.errors import ArgumentError, ImageFileError
from matlab_compat.images.options import read_options

if TYPE_CHECKING:
    from PIL.Image import Image

# Named so that no file can reach Pillow's EPS reader, which runs Ghostscript.
FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "GIF", "PPM", "WEBP", "JPEG2000", "PCX", "SUN")
EXTENSIONS = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".webp", ".jp2", ".pcx", ".ras"),
)

_EXIF_ORIENTATION = 0x0112
# For each EXIF orientation: whether to transpose, then the steps along rows and along columns.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Picture(NamedTuple):
    pixels: np.ndarray
    colormap: np.ndarray | None = None
    alpha: np.ndarray | None = None


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _decode_as(data: bytes, raw_mode: str) -> np.ndarray:
    from PIL import Image

    image = Image.open(io.BytesIO(data), formats=FORMATS)
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    return np.asarray(image)


def _samples(image: "Image", data: bytes, raw_mode: str) -> np.ndarray:
    """Every sample at its full depth.

    Of 16-bit colour, Pillow keeps the high bytes. Told the other byte order, it gives the low ones.
    """
    if raw_mode == "LA;16B":
        return _decode_as(data, "RGBA").view(">u2").astype(np.uint16)
    samples = np.array(image)
    if samples.ndim == 3 and raw_mode[:-1].endswith(";16") and raw_mode[-1] in _OTHER_BYTE:
        low = _decode_as(data, raw_mode[:-1] + _OTHER_BYTE[raw_mode[-1]])
        return samples.astype(np.uint16) << 8 | low
    if image.mode == "1":
        return samples.view(np.uint8) != 0  # Pillow stores True as 255
    if image.mode == "I" and (image.format == "PPM" or "16" in raw_mode):
        return samples.astype(np.int16 if raw_mode.endswith("S") else np.uint16)
    return samples.astype(samples.dtype.newbyteorder("="), copy=False)


def _decode(data: bytes, true_colour: bool) -> tuple[Picture, Any]:
    """The picture, and its EXIF orientation."""
    from PIL import Image

    image: Any = Image.open(io.BytesIO(data), formats=FORMATS)
    raw_mode = _raw_mode(image.tile[0]) if image.tile else ""
    image.load()
    orientation = image.getexif().get(_EXIF_ORIENTATION)

    if image.mode == "P" and not true_colour:
        colormap = np.reshape(image.getpalette("RGB"), (-1, 3)) / 255
        has_alpha = "transparency" in image.info
        alpha = np.array(image.convert("RGBA"))[:, :, 3] if has_alpha else None
        return Picture(np.array(image), colormap, alpha), orientation
    if image.mode == "CMYK" and image.format == "TIFF" and not true_colour:
        return Picture(_samples(image, data, raw_mode)), orientation
    if image.mode not in ("1", "L", "LA", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        image, raw_mode = image.convert("RGBA" if image.has_transparency_data else "RGB"), ""

    samples = _samples(image, data, raw_mode)
    if samples.ndim == 2 or samples.shape[2] == 3:
        return Picture(samples), orientation
    colours = samples[:, :, 0] if samples.shape[2] == 2 else samples[:, :, :3]
    return Picture(colours, alpha=samples[:, :, -1]), orientation


def read_picture(
    filename: str | os.PathLike[str], true_colour: bool = False, upright: bool = False
) -> Picture:
    """Decode a file. With `true_colour`, palette and CMYK images become RGB."""
    from PIL import UnidentifiedImageError

    if not isinstance(filename, str | os.PathLike):
        raise ArgumentError(f"expected the path of an image; got {type(filename).__name__}")
    refusal = f"cannot read the image {os.fspath(filename)!r}"
    try:
        data = Path(filename).expanduser().read_bytes()
        picture, orientation = _decode(data, true_colour)
    except UnidentifiedImageError as error:
        unknown = f"it is not a kind of {', '.join(FORMATS)} file that Pillow knows"
        cause = unknown if data else "the file is empty"
        raise ImageFileError(f"{refusal}: {cause}") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged data
        raise ImageFileError(f"{refusal}: {getattr(error, 'strerror', None) or error}") from error

    if not upright or orientation not in _UPRIGHT:
        return picture
    transposed, down, across = _UPRIGHT[orientation]

    def turn(plane: np.ndarray) -> np.ndarray:
        return (plane.swapaxes(0, 1) if transposed else plane)[::down, ::across]

    alpha = None if picture.alpha is None else turn(picture.alpha)
    return Picture(turn(picture.pixels), picture.colormap, alpha)


def imread(filename: str | os.PathLike[str], *args: Any, nargout: int = 1, **keywords: Any) -> Any:
    """Read an image as MATLAB does: H x W or H x W x 3, of bool, uint8 or uint16.

    A palette image gives its indices, from 0. `nargout=2` adds the colour map (M x 3, from 0 to 1)
    and `nargout=3` the alpha channel; each is None where the file has none. The format is told by
    content, so a format argument is ignored. `autoOrient=True` applies the EXIF orientation.
    """
    pairs = args[len(args) % 2 :]
    options = read_options("imread", {"autoOrient": False}, pairs, keywords)
    if len(args) % 2 and not isinstance(args[0], str):
        raise ArgumentError(f"imread reads a file's first frame only; got the index {args[0]!r}")
    if nargout not in (1, 2, 3):
        raise ArgumentError(f"imread: nargout must be 1, 2 or 3; got {nargout!r}")
    picture = read_picture(filename, upright=bool(options["autoOrient"]))
    return picture.pixels if nargout == 1 else tuple(picture[:nargout])
