"""Run a model on images, preprocessed as the model describes (see `vlnn info`).

Scores are printed as the top classes. With --out, a map of 1 or 3 channels is written as an image,
and any other as the label of its highest channel. An image that is too large for the memory is
evaluated in tiles. An unreadable one is reported and passed over, and the exit code is then 1.

examples:
  vlnn run imagenet-vgg-f.mat cat.jpg photos/
  vlnn run imagenet-vgg-f.mat photos/ --var x18 --save features.npz
  vlnn run dncnn.mat noisy/ --white 1 --residual subtract --out denoised/
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from vlnn.base.errors import ArgumentError, Error, ShapeError, UnknownLayerError
from vlnn.base.settings import parse_bytes
from vlnn.cli import models
from vlnn.cli.batches import Evaluator, Item, batches, find_images, read_ahead
from vlnn.cli.common import add_device_argument, choose_device
from vlnn.cli.results import Archive, Folder, top_classes
from vlnn.cli.terminal import FAILURE, SUCCESS, complain, say, say_json
from vlnn.dagnn import DagNN
from vlnn.dagnn.ends import first_input, inference, outputs_before
from vlnn.dagnn.meta import class_names
from vlnn.dagnn.text import dims
from vlnn.images.preprocess import Preprocessing
from vlnn.simplenn.chain import with_meta

Record = dict[str, Any]


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _size(text: str) -> tuple[int, ...] | str:
    return "original" if text.strip().lower() == "original" else models.lengths(text)[:2]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser)
    parser.add_argument(
        "images", metavar="IMAGE", nargs="+", type=models.path, help="a file, or a folder to search"
    )

    add = parser.add_argument_group("preprocessing").add_argument
    add("--input", metavar="NAME", help="the variable to feed; by default the first input")
    add("--size", metavar="HxW", type=_size, help="resize to this, or keep the 'original' size")
    add("--no-crop", action="store_true", help="stretch the whole image, and crop nothing")
    add("--white", metavar="N", type=float, help="the value of white: 255 (default), or often 1")

    add = parser.add_argument_group("results").add_argument
    add(
        "--var",
        dest="vars",
        metavar="NAME",
        action="append",
        help="a variable to compute (repeatable); by default the last before any loss",
    )
    add("--top", metavar="K", type=_count, default=5, help="how many classes to print (5)")
    add("-o", "--out", metavar="FOLDER", type=models.path, help="write maps here, as PNG files")
    add("--force", action="store_true", help="replace earlier files in that folder")
    add("--labels", action="store_true", help="write labels, even of a map with 3 channels")
    add("--residual", choices=["add", "subtract"], help="write the input plus or minus the map")
    add("--save", metavar="FILE", type=models.path, help="save the variables as .npz or .mat")

    add = parser.add_argument_group("evaluation").add_argument
    add("--batch", metavar="N", type=_count, default=32, help="the most images at once (32)")
    add("--memory", metavar="SIZE", help="the most that the network may use, such as 1GiB")
    add("--tile", metavar="N", type=_count, help="evaluate in tiles of this side")
    add("--mode", choices=["test", "normal"], default="test", help="normal uses batch statistics")
    add_device_argument(parser)


def _outputs(net: DagNN, image: str, asked: list[str] | None) -> list[str]:
    outputs = asked or [inference(net, given=[image]).last_output()]
    needed = inference(net, outputs)
    if others := [name for name in needed.inputs if name != image]:
        raise ArgumentError(f"{outputs} cannot be had from {image!r} alone, without {others}")
    unknown = {name: kind for kind, names in net.unknown_layers().items() for name in names}
    if obstacles := [layer for layer in needed.layers if layer.name in unknown]:
        kinds = ", ".join(dict.fromkeys(repr(unknown[layer.name]) for layer in obstacles))
        earlier = outputs_before(needed, obstacles)
        way_out = f", or stop before them: --var {earlier[-1]}" if earlier else ""
        raise UnknownLayerError(
            f"the result needs layers of the unknown type(s) {kinds}. Register them in a file for "
            f"--import{way_out}"
        )
    return needed.outputs


class _Job:
    """What is done with each image's results."""

    def __init__(self, net: DagNN, steps: Preprocessing, files: list[Path], args: Any) -> None:
        self.steps, self._args = steps, args
        self._classes = class_names(net.meta)
        self.folder = args.out and Folder(args.out, [args.model, *files], args.force)
        self.archive = args.save and Archive(args.save, [args.model, *files])
        self.has_unused_maps = False

    def finish(self, item: Item, values: dict[str, np.ndarray]) -> Record:
        if self.archive:
            self.archive.add(item.file, values)
        records: Record = {}
        for name, value in values.items():
            record: Record = {"size": value.shape}
            records[name] = record
            if value.shape[:2] == (1, 1) and not (self.archive and self._args.vars):
                record["top"] = top_classes(value.ravel(), self._classes, self._args.top)
                continue
            record["range"] = [value.min(), value.max()]
            if value.shape[:2] != (1, 1) and self.folder:
                record["image"] = str(self._write(item, value, name if len(values) > 1 else ""))
            self.has_unused_maps |= not (self.folder or self.archive)
        return records

    def _write(self, item: Item, value: np.ndarray, suffix: str) -> Path:
        if self._args.residual:
            if value.shape != item.pixels.shape:
                raise ShapeError(
                    f"--residual needs a result of the input's size, {dims(item.pixels.shape)}; "
                    f"it is {dims(value.shape)}"
                )
            sign = 1 if self._args.residual == "add" else -1
            value = self.steps.uncentred(item.pixels + sign * value)
        channels = value.shape[2]
        if self._args.labels or channels not in (1, 3) or 1 < channels == len(self._classes):
            return self.folder.write_labels(item.name, suffix, value.argmax(axis=2), channels)
        return self.folder.write_image(item.name, suffix, value / self.steps.white)


def _lines(record: Record) -> Iterator[str]:
    yield record["file"]
    for name, output in record["outputs"].items():
        label = f"{name}: " if len(record["outputs"]) > 1 else ""
        for entry in output.get("top", ()):
            number = f"class {entry['class']}"
            text = f"{entry['name']} ({number})" if entry["name"] else number
            yield f"  {label}{entry['score']:8.4f}  {text}"
        if "range" in output:
            low, high = output["range"]
            written = f" -> {output['image']}" if "image" in output else ""
            yield f"  {name}: {dims(output['size'])}, from {low:.4g} to {high:.4g}{written}"


def _records(items: list[Item], evaluator: Evaluator, job: _Job) -> Iterator[Record]:
    """Only the faults of an image are caught: any other would recur with the next."""
    try:
        results = [] if items[0].error else evaluator([item.pixels for item in items])
    except (ShapeError, MemoryError) as error:
        items = [
            item._replace(error=f"{item.file}: {str(error) or 'out of memory'}") for item in items
        ]
    for k, item in enumerate(items):
        try:
            outcome = (
                {"error": item.error} if item.error else {"outputs": job.finish(item, results[k])}
            )
        except Error as error:
            outcome = {"error": f"{item.file}: {error}"}
        yield {"file": str(item.file), **outcome}


def _preprocessing(net: DagNN, image: str, args: argparse.Namespace) -> Preprocessing:
    """Whatever has to be guessed is said."""
    steps = Preprocessing.of(net, image, strict=False).changed(
        args.size, not args.no_crop, args.white
    )
    if steps.average is None and args.white is None:
        complain("note", "the model records no mean; trying values from 0 to 255 (see --white)")
    if not (steps.size or args.size or args.out) and (size := models.one_score_size(net, image)):
        complain("note", f"the model records no size; trying {dims(size)}, its field (see --size)")
        return steps.changed(size)
    return steps


def _process(found: list[Item], evaluator: Evaluator, job: _Job, args: Any) -> list[Record]:
    """Results are printed as they come, around a progress bar if there is a terminal."""
    records = []
    with tqdm(total=len(found), unit="image", disable=None, leave=False) as bar:
        evaluator.progress = lambda done, total: bar.set_postfix_str(f"tile {done}/{total}")
        for items in batches(read_ahead(found, job.steps), evaluator, args.batch):
            finished = list(_records(items, evaluator, job))
            bar.update(len(items))
            with tqdm.external_write_mode():
                for record in finished:
                    if "error" in record:
                        complain("error", record["error"])
                    elif not args.json:
                        say(*_lines(record))
            records += finished
    return records


def execute(args: argparse.Namespace) -> int:
    if args.tile and args.mode != "test":
        raise ArgumentError("--tile needs --mode test: a tile's statistics are not the image's")
    memory = parse_bytes(args.memory, "--memory") if args.memory else None
    device = choose_device(args.device)
    net = with_meta(models.open_model(args))
    image = net.vars[args.input or first_input(net)].name
    outputs = _outputs(net, image, args.vars)
    found = find_images(args.images, skip=args.out)
    job = _Job(net, _preprocessing(net, image, args), [item.file for item in found], args)
    net.move(device)
    net.mode = args.mode

    records = _process(found, Evaluator(net, image, outputs, memory, args.tile), job, args)
    saved = job.archive.write() if job.archive else {}
    if args.json:
        say_json({"model": str(args.model), "device": device, "images": records, "saved": saved})
    elif saved:
        say(f"saved {', '.join(saved.values())} and files in {args.save}")
    if job.has_unused_maps:
        complain("note", "add --out FOLDER to write images, or --save FILE for the values")
    return FAILURE if any("error" in record for record in records) else SUCCESS
