"""Run a model on images, preprocessed as the model describes (see `vlnn info`).

Scores are printed as the top classes. With --out, a map is written as an image, as probabilities
or as labels. An image that is too large for the memory is evaluated in tiles. One that fails is
named, the rest are processed, and the exit code is then 1.

examples:
  vlnn run imagenet-vgg-f.mat cat.jpg photos/
  vlnn run imagenet-vgg-f.mat photos/ --var x18 --save features.npz
  vlnn run dncnn.mat noisy/ --white 1 --residual subtract --out denoised/
  vlnn run stereo.mat --input left=left/ --input right=right/ --white 255 --save disparity.mat
"""

import argparse
import contextlib
import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from vlnn.base.errors import ArgumentError, UnknownLayerError
from vlnn.base.settings import parse_bytes
from vlnn.cli import models, overrides
from vlnn.cli.common import add_device_argument, choose_device, count
from vlnn.cli.run.batches import Evaluator, batches
from vlnn.cli.run.inputs import ARRAY_FILES, Item, Reader, Source, find_images, paired
from vlnn.cli.run.job import Job, Outcome, Record
from vlnn.cli.run.maps import Output, Renderer, ResidualError
from vlnn.cli.run.read_ahead import ReadAhead
from vlnn.cli.terminal import FAILURE, SUCCESS, complain, say, say_json
from vlnn.dagnn import DagNN, UnknownLayer
from vlnn.dagnn.inference import Inference, first_input, inference, is_loss, outputs_before
from vlnn.dagnn.meta import class_names
from vlnn.dagnn.text import dims
from vlnn.images.folders import Search
from vlnn.images.input_size import classifier_size
from vlnn.images.preprocess import Preprocessing
from vlnn.simplenn.chain import as_dagnn

_RESIDUALS = {
    "--residual subtract": "If the network predicts the noise, as DnCNN does",
    "--residual add": "If it predicts the missing detail, as VDSR does",
    "--residual none": "To write the result itself",
}


def _size(text: str) -> tuple[int, ...] | str:
    return "original" if text.strip().lower() == "original" else models.lengths(text)[:2]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser)
    parser.add_argument(
        "images", metavar="IMAGE", nargs="*", type=models.path, help="a file, or a folder to search"
    )

    add = parser.add_argument_group("inputs").add_argument
    add(
        "--input",
        dest="inputs",
        metavar="NAME[=SOURCE]",
        action="append",
        default=[],
        help="the variable for IMAGE, by default the first input; or, with a SOURCE, a further "
        "input: an image, an array in a .npy, .npz or .mat, a folder of those, or a number",
    )
    add("--size", metavar="HxW", type=_size, help="resize to this, or keep the 'original' size")
    add("--no-crop", action="store_true", help="stretch the whole image, and crop nothing")
    overrides.add_arguments(parser, "in place of what the model records")

    results = parser.add_argument_group("results")
    models.add_vars_argument(results, "a variable to compute; by default the last before any loss")
    add = results.add_argument
    add("--top", metavar="K", type=count, default=5, help="how many classes to print (5)")
    add("-o", "--out", metavar="FOLDER", type=models.path, help="write maps here, as images")
    add("--labels", action="store_true", help="write labels, even of a map with 3 channels")
    add("--save", metavar="FILE", type=models.path, help="save the variables as .npz or .mat")
    models.add_force_argument(parser)

    add = parser.add_argument_group("evaluation").add_argument
    add("--batch", metavar="N", type=count, default=32, help="the most images at once (32)")
    add("--memory", metavar="SIZE", help="the most that the network may use, such as 1GiB")
    add("--tile", metavar="N", type=count, help="evaluate in tiles of this side")
    add("--mode", choices=["test", "normal"], help="normal has dropout and the batch's moments")
    add_device_argument(parser)


def _source(text: str) -> Source:
    if not (path := models.path(text)).exists():
        with contextlib.suppress(ValueError):
            return float(text)
    if not text or not path.exists():
        raise ArgumentError(f"--input takes a file, a folder or a number, and {text!r} is none")
    return path


def _holds_images(source: Source) -> bool:
    return isinstance(source, Path) and source.suffix.lower() not in ARRAY_FILES


def _inputs(net: DagNN, args: argparse.Namespace) -> tuple[str, list[Path], dict[str, Source]]:
    """The variable for the images, their paths, and the sources of the other inputs."""
    names_only, sources = [], {}
    for text in args.inputs:
        name, equals, source = text.partition("=")
        if text in net.vars or not equals:
            names_only.append(net.vars[text].name)
        elif (name := net.vars[name.strip()].name) in sources:
            raise ArgumentError(f"--input {name} is given twice")
        else:
            sources[name] = _source(source.strip())
    if len(names_only) > 1 or (names_only and names_only[0] in sources):
        raise ArgumentError("IMAGE feeds one input. Give each other one as --input NAME=SOURCE")
    if args.images:
        unfed = (name for name in [first_input(net), *net.getInputs()] if name not in sources)
        if image := next(iter(names_only), None) or next(unfed, None):
            return image, args.images, sources
        raise ArgumentError("every input has a source, so there is none left for IMAGE")
    for name in sorted(sources, key=lambda name: name != first_input(net)):
        if isinstance(path := sources[name], Path) and _holds_images(path):
            return name, [path], {other: sources[other] for other in sources if other != name}
    raise ArgumentError("there is no image to run on: name a file or a folder")


def _ask_for(names: list[str]) -> str:
    return " ".join(f"--input {name}=FILE" for name in names)


def _last_output(net: DagNN, given: list[str]) -> str:
    """The last variable before any loss. Refused if a later layer only lacks an input."""
    name = inference(net, given=given).last_output()
    for layer in net.layers:
        is_known = not (is_loss(net, layer) or isinstance(layer.block, UnknownLayer))
        if is_known and name in layer.inputs:
            lacking = [one for one in inference(net, layer.outputs).inputs if one not in given]
            raise ArgumentError(
                f"layer {layer.name!r} needs further inputs. Add {_ask_for(lacking)}, or stop "
                f"before it: --var {name}"
            )
    return name


def _needed(net: DagNN, given: list[str], asked: list[str] | None) -> Inference:
    needed = inference(net, asked or [_last_output(net, given)])
    if lacking := [name for name in needed.inputs if name not in given]:
        raise ArgumentError(f"{needed.outputs} also need(s) {lacking}: add {_ask_for(lacking)}")
    if unused := [name for name in given if name not in needed.inputs]:
        raise ArgumentError(f"{needed.outputs} do(es) not depend on {unused}: choose a --var")
    unknown = {name: kind for kind, names in net.unknown_layers().items() for name in names}
    if blocking := [layer for layer in needed.layers if layer.name in unknown]:
        kinds = ", ".join(dict.fromkeys(repr(unknown[layer.name]) for layer in blocking))
        earlier = outputs_before(needed, blocking)
        hint = f", or stop before them: --var {earlier[-1]}" if earlier else ""
        raise UnknownLayerError(
            f"the result needs layers of the unknown type(s) {kinds}. Translate them with "
            f"`vlnn port MODEL --source FOLDER -o layers.py`, and add --import layers.py{hint}"
        )
    return needed


def _preprocessing(
    net: DagNN, name: str, outputs: list[Output], args: argparse.Namespace
) -> Preprocessing:
    steps = Preprocessing.of(net, name)
    if steps.white is None:
        raise overrides.unknown_white(args)
    restores = all(output.is_like_input for output in outputs)
    is_whole = restores or (args.out and all(o.is_dense for o in outputs))
    size = args.size
    if restores and all(output.is_local for output in outputs) and not steps.is_per_pixel():
        size = size or "original"  # the recorded size is that of its training patches
    # With several inputs, the receptive field says nothing about one input's size.
    needs_size = not (steps.size or size or args.out or any("=" in text for text in args.inputs))
    if needs_size and (size := classifier_size(net, name) or None):
        complain("note", f"the model records no size; using its receptive field, {dims(size)}")
    return steps.changed(size, crop=not (args.no_crop or is_whole))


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
            files = output.get("image") or ", ".join(output.get("images", ()))
            written = f" -> {files}" if files else ""
            yield f"  {name}: {dims(output['size'])}, from {low:.4g} to {high:.4g}{written}"


def _process(found: ReadAhead, job: Job, args: argparse.Namespace) -> list[Record]:
    """Reading, evaluating and reporting overlap. Results are printed as they come."""
    records: list[Record] = []

    def report(outcomes: list[Outcome]) -> None:
        batch = [record for outcome in outcomes for record in job.records(outcome)]
        records.extend(batch)
        bar.update(len(batch))
        with tqdm.external_write_mode():
            for failed, group in itertools.groupby(batch, lambda record: "error" in record):
                if failed:
                    for record in group:
                        complain("error", record["error"])
                elif not args.json:  # in one write, since each waits for the GIL again
                    say(*(line for record in group for line in _lines(record)))

    with (
        tqdm(total=len(found), unit="image", disable=None, leave=False) as bar,
        contextlib.closing(found.items()) as items,
        ThreadPoolExecutor(1) as reporter,
    ):
        job.evaluator.progress = lambda done, total: bar.set_postfix_str(f"tile {done}/{total}")
        reported: Future[None] = Future()
        reported.set_result(None)  # the reporter's thread must not start before the readers fork
        for batch in batches(items, job.evaluator, args.batch):
            outcomes = job.evaluate(batch)
            reported.result()
            reported = reporter.submit(report, outcomes)
        reported.result()
    return records


def _find(
    paths: list[Path], sources: dict[str, Source], out: Path | None
) -> tuple[list[Item], dict[Path, str]]:
    """The items to run, including unreadable ones, and the files that are skipped."""
    search = Search(out)
    found = find_images(paths, search)
    for name, source in sources.items():
        found = paired(found, name, source, search)
    found += [Item(path, path, error=error) for path, error in search.failed.items()]
    return found, dict(sorted(search.skipped.items()))


def _prepare(
    net: DagNN, image: str, others: list[str], found: list[Item], args: argparse.Namespace
) -> tuple[Reader, Job]:
    needed = _needed(net, [image, *others], args.vars)
    outputs = {name: Output.of(net, image, name) for name in needed.outputs}
    image_inputs = {
        name for item in found for name in item.sources if _holds_images(item.sources[name])
    }
    steps = {
        name: _preprocessing(net, name, list(outputs.values()), args)
        for name in [image, *sorted(image_inputs)]
    }
    own = steps[image]
    # A recorded `residual` applies to the final outputs, not to inner variables.
    final = inference(net, given=[image, *others]).outputs
    residuals = {name: own.residual if name in final else args.residual for name in outputs}
    renderers = {
        name: Renderer(net, outputs[name], own, residuals[name], args.labels) for name in outputs
    }
    luminance = own.channels == 1 and all(
        output.is_like_input and (residuals[name] or not output.activation)
        for name, output in outputs.items()
    )
    memory = parse_bytes(args.memory, "--memory") if args.memory else None
    evaluator = Evaluator(net, image, needed, memory, args.tile)
    files = (file for item in found for file in [item.file, *item.sources.values()])
    inputs = [args.model, *(file for file in files if isinstance(file, Path))]
    job = Job(evaluator, renderers, class_names(net.meta), inputs, args)
    return Reader(net, image, steps, luminance), job


def execute(args: argparse.Namespace) -> int:
    if (args.labels or args.residual) and args.save and not args.out:
        raise ArgumentError("--residual and --labels apply to --out. --save keeps the variables")
    device = choose_device(args.device)
    loaded = models.open_model(args)
    overrides.record(loaded, args)
    net = as_dagnn(loaded)
    net.move(device)
    net.mode = args.mode
    image, paths, sources = _inputs(net, args)
    found, skipped = _find(paths, sources, args.out)
    reader, job = _prepare(net, image, list(sources), found, args)

    for path, reason in skipped.items():
        complain("note", f"skipped {path}: {reason}")
    try:
        records = _process(ReadAhead(reader, found, args.batch, device), job, args)
    except ResidualError as error:
        raise ArgumentError(f"{error}.{overrides.alternatives(args, _RESIDUALS)}") from None
    saved = job.archive.write() if job.archive else {}
    if args.json:
        facts = {"images": records, "skipped": skipped, "saved": saved}
        say_json({"model": str(args.model), "device": device, **facts})
    elif saved:
        say(f"saved {', '.join(saved.values())} and files in {args.save}")
    if job.has_unused_maps:
        complain("note", "add --out FOLDER to write images, or --save FILE for the values")
    return FAILURE if any("error" in record for record in records) else SUCCESS
