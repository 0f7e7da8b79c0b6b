import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vlnn
from matlab_compat import im2uint8, imread, imresize, imwrite, loadmat
from tests.dagnn import recorded
from vlnn import dagnn
from vlnn.cli.demo import data_folder
from vlnn.cuda.runtime.device import Gpu
from vlnn.dagnn import registry
from vlnn.dagnn.executor.evaluator import Evaluation

DIGITS = data_folder() / "digits.mat"


def picture(name, shape=(12, 10), seed=0):
    image = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    imwrite(image, name)
    return image


def save_filter(filters=1, output="y"):
    """A network of one 3 x 3 convolution, in filter.mat."""
    vlnn.rng(0)
    net = dagnn.DagNN()
    net.addLayer("conv", dagnn.Conv(size=[3, 3, 1, filters], pad=1), "x", output, ["f", "b"])
    net.initParams()
    net.meta.normalization = {"white": 255}
    vlnn.save(net, "filter.mat")
    return lambda x: vlnn.vl_nnconv(np.float32(x), net.params["f"].value, None, pad=1)


@pytest.fixture
def digits(cli):
    """Five held-out digits in the folder "mes chiffres é", and what they show."""
    samples = np.load(data_folder() / "digits-held-out.npz")
    Path("mes chiffres é").mkdir()
    for k in range(5):
        imwrite(samples["images"][..., k], f"mes chiffres é/{k} à.png")
    return [str(label - 1) for label in samples["labels"][:5]]


def test_classifies_a_folder(cli, digits):
    outcome = cli("run", DIGITS, "mes chiffres é", "--batch", 2, "--top", 3, "--json")
    assert (outcome.code, outcome.err) == (0, "")
    tops = [image["outputs"]["prob"]["top"] for image in outcome.json["images"]]
    assert [top[0]["name"] for top in tops] == digits
    assert all(len(top) == 3 and top[0]["score"] > 0.5 > top[1]["score"] for top in tops)

    lines = cli("run", DIGITS, "mes chiffres é/1 à.png").out.splitlines()
    assert lines[0] == os.path.normpath("mes chiffres é/1 à.png")
    assert lines[1].split()[1:] == [digits[1], "(class", f"{int(digits[1]) + 1})"]


def test_a_classifier_without_meta_gets_images_of_its_receptive_field(cli, models):
    picture("a.png", (90, 70, 3))
    outcome = cli("run", models / "mnist-dag.mat", "a.png", "--json", "--white", 255)
    assert "using its receptive field, 28x28" in outcome.err
    assert outcome.json["images"][0]["outputs"]["ip2"]["size"] == [1, 1, 10]


def test_a_bad_image_does_not_lose_the_rest(cli, digits):
    Path("mes chiffres é/2 à.png").write_text("no image")
    picture("tiny.png", (3, 3))
    Path("empty").mkdir()
    paths = ["absent.png", "tiny.png", "mes chiffres é", "empty"]
    outcome = cli("run", DIGITS, *paths, "--size", "original", "--json", "--save", "a.npz")
    assert outcome.code == 1
    failed = [image["file"] for image in outcome.json["images"] if "error" in image]
    assert failed == ["absent.png", "tiny.png", os.path.normpath("mes chiffres é/2 à.png"), "empty"]
    lines = outcome.err.replace("\\\\", "\\").splitlines()  # quoting doubles Windows' separators
    assert all(name in line for name, line in zip(failed, lines, strict=True))
    saved = np.load("a.npz")
    assert saved["files"].tolist() == [f"mes chiffres é{os.sep}{k} à.png" for k in (0, 1, 3, 4)]
    assert saved["prob"].argmax(axis=2).ravel().tolist() == [int(digits[k]) for k in (0, 1, 3, 4)]


@pytest.mark.parametrize(("name", "read"), [("a b.npz", np.load), ("a b.mat", loadmat)])
def test_saves_named_variables(cli, digits, name, read):
    options = ["--var", "pool", "--var", "scores", "--save", name]
    assert cli("run", DIGITS, "mes chiffres é", *options).code == 0
    saved, net = read(name), vlnn.load(DIGITS)
    net.eval({"input": vlnn.preprocess(net, saved["files"])}, outputs=["pool", "scores"])
    for var in ("pool", "scores"):
        assert_allclose(saved[var], net.vars[var].value, atol=1e-5, strict=True)


def test_saves_maps_of_several_sizes(cli):
    convolve, images = save_filter(), [picture("a.png"), picture("b.png", (5, 6))]
    for name in ("y.npz", "y.mat"):
        cli("run", "filter.mat", "a.png", "b.png", "--save", name)
    for k, image in enumerate(images):
        assert_allclose(np.load("y.npz")[f"y/{k}"][:, :, 0], convolve(image), atol=1e-3)
        assert_allclose(loadmat("y.mat").y[k].squeeze(), convolve(image), atol=1e-3)


@pytest.mark.parametrize("tiling", [[], ["--tile", 5]], ids=["whole", "tiled"])
def test_writes_the_input_minus_the_result(cli, device, tiling):
    convolve, x = save_filter(), picture("in/deep/a.png") / 255
    options = ["--white", 1, "--residual", "subtract", "--device", device.name, *tiling]
    assert cli("run", "filter.mat", "in", "-o", "out", *options)[::2] == (0, "")
    assert_allclose(imread("out/deep/a.png"), im2uint8(x - convolve(x)).astype(int), atol=1)


def test_only_the_result_of_each_batch_is_read_from_the_gpu(cli, device, monkeypatch):
    if device.name != "gpu":
        pytest.skip("needs a GPU or its simulator")
    net = dagnn.DagNN()
    net.addLayer("bn", dagnn.BatchNorm(numChannels=1), "x", "y", ["g", "b", "m"])
    net.initParams()
    net.params["m"].value = np.ones((1, 2), np.float32)
    vlnn.save(net, "bn.mat")
    for k in range(6):
        picture(f"in/{k}.png", (3, 3))
    sizes, download = [], Gpu.download
    monkeypatch.setattr(
        Gpu, "download", lambda gpu, host, at: sizes.append(host.size) or download(gpu, host, at)
    )
    options = ["--white", 1, "--batch", 1, "--save", "y.npz", "--device", "gpu"]
    assert cli("run", "bn.mat", "in", *options).code == 0
    assert sizes[sizes.index(9) :] == [9] * 6


def test_an_image_too_large_for_the_memory_is_tiled(cli, monkeypatch):
    convolve, image = save_filter(filters=4), picture("a.png", (300, 400))
    shapes, finish = [], Evaluation.finish
    monkeypatch.setattr(
        Evaluation,
        "finish",
        lambda self: shapes.extend(x.shape for x in self.inputs.values()) or finish(self),
    )
    options = ["--memory", "1MiB", "--save", "y.npz", "--device", "cpu"]
    assert cli("run", "filter.mat", "a.png", *options).code == 0
    assert len(shapes) > 2
    assert all(4 * 5 * height * width < 2**20 for height, width, *_ in shapes)
    assert_allclose(np.load("y.npz")["y"][..., 0], convolve(image), atol=1e-3)


def test_many_channels_become_labels(cli):
    convolve, image = save_filter(filters=4), picture("a.png")
    cli("run", "filter.mat", "a.png", "--out", "out")
    assert_array_equal(imread("out/a.png"), convolve(image).argmax(axis=2))


def test_without_a_folder_nothing_is_written_and_a_note_says_how(cli, tmp_path):
    save_filter(), picture("a.png")
    outcome = cli("run", "filter.mat", "a.png")
    assert "y: 12x10x1, from" in outcome.out
    assert "--out FOLDER" in outcome.err
    assert len(list(tmp_path.iterdir())) == 2


def test_results_replace_neither_inputs_nor_each_other(cli):
    save_filter(filters=4)
    first = picture("a.png")
    picture("a.bmp", seed=1), picture("other/A.png", seed=2)

    def written(*options):
        files = ["a.bmp", "a.png", "other/A.png"]
        outcome = cli("run", "filter.mat", *files, "-o", ".", "--json", *options)
        return [image["outputs"]["y"]["image"] for image in outcome.json["images"]]

    assert written() == ["a-2.png", "a-3.png", "A-4.png"]
    assert written("--force") == ["a-2.png", "a-3.png", "A-4.png"]
    assert not {*written()} & {"a-2.png", "a-3.png", "A-4.png"}
    assert_array_equal(imread("a.png"), first)

    model = Path("filter.mat").read_bytes()
    assert cli("run", "filter.mat", "a.png", "--save", "other/../filter.mat", "--force").code == 1
    assert Path("filter.mat").read_bytes() == model


def test_a_name_from_the_model_stays_inside_the_folder(cli, tmp_path):
    save_filter(filters=4, output="../../up"), picture("a.png")
    options = ["--var", "x", "--var", "../../up", "--save", "v.npz"]
    assert cli("run", "filter.mat", "a.png", "-o", "one/two", *options).code == 0
    assert {file.parent for file in tmp_path.rglob("a-*")} == {tmp_path / "one" / "two"}
    assert sorted(np.load("v.npz")) == ["files", "x", "x______up"]


def test_an_unknown_layer_is_avoided_or_imported(cli):
    picture("a.png")
    vlnn.save(
        {
            "layers": [{"type": "relu"}, {"type": "halve"}],
            "meta": {"normalization": {"white": 255}},
        },
        "net.mat",
    )
    assert "and add --import layers.py, or stop before them: --var x1" in (
        cli("run", "net.mat", "a.png").err
    )
    Path("my layers.py").write_text(
        "import vlnn\n"
        "class Halve(vlnn.dagnn.Layer):\n"
        "    def forward(self, inputs, params):\n"
        "        return [inputs[0] / 2]\n"
        "vlnn.register_layer('halve', Halve)\n"
    )
    try:
        cli(
            "run",
            "net.mat",
            "a.png",
            "--import",
            "my layers.py",
            "--save",
            "a.npz",
        )
    finally:
        vlnn.register_layer("halve", None)
    assert_array_equal(np.load("a.npz")["x2"].squeeze(), imread("a.png") / 2)


def test_dncnn_denoises(cli, models):
    clean = imread(models / "set12" / "01.png")[64:128, 64:128] / 255
    imwrite(clean + np.random.default_rng(0).normal(0, 25 / 255, clean.shape), "noisy.png")
    words = ["run", models / "dncnn-sigma25.mat", "noisy.png", "-o", "out"]
    for option in ("--white 1", "--residual subtract"):
        outcome = cli(*words)
        assert (outcome.code, Path("out").exists()) == (1, False)
        (line,) = (line for line in outcome.err.splitlines() if line.endswith(option))
        words = shlex.split(line.replace(os.sep, "/"))[1:]
    assert cli(*words).code == 0
    before, after = (np.std(imread(name) / 255 - clean) for name in ("noisy.png", "out/noisy.png"))
    assert after < before * 0.6


def test_every_file_that_is_passed_over_is_named(cli, symlinks):
    save_filter(), picture("in/a.png"), picture("elsewhere/b.png"), picture("in/out/old.png")
    for name in ("notes.txt", "._a.png", "IMG_1.HEIC"):
        Path("in", name).touch()
    Path("in/linked").symlink_to("../elsewhere")
    Path("in/loop").symlink_to(".")
    outcome = cli("run", "filter.mat", "in", "-o", "in/out", "--residual", "add", "--json")
    done = {Path(one["file"]).as_posix(): "error" not in one for one in outcome.json["images"]}
    assert done == {"in/a.png": True, "in/linked/b.png": True, "in/IMG_1.HEIC": False}
    skipped = [Path(name).as_posix() for name in outcome.json["skipped"]]
    assert skipped == ["in/._a.png", "in/loop", "in/notes.txt", "in/out"]
    assert all(name in outcome.err for name in [*outcome.json["skipped"], "IMG_1.HEIC"])
    assert outcome.code == 1


class Picky(dagnn.ElementWise):
    def forward(self, inputs, params):
        if not inputs[0].min():
            raise KeyError("black")
        return [np.where(inputs[0] == 255, np.inf, inputs[0])]


def test_a_failure_in_a_batch_costs_only_its_own_image(cli, monkeypatch):
    monkeypatch.setitem(registry._registered, "picky", Picky)
    vlnn.save({"layers": [{"type": "picky"}]}, "net.mat")
    Path("in").mkdir()
    for name, level in {"a": 9, "b": 0, "c": 255, "d": 7}.items():
        imwrite(np.full((4, 4), level, np.uint8), f"in/{name}.png")
    outcome = cli("run", "net.mat", "in", "--white", 255, "-o", "out", "--device", "cpu")
    assert outcome.code == 1
    assert "b.png: KeyError: 'black'" in outcome.err
    assert "c.png: the result 'x1' holds NaN or infinity" in outcome.err
    assert {file.name: imread(file).max() for file in Path("out").iterdir()} == {
        "a.png": 9,
        "d.png": 7,
    }


@pytest.mark.parametrize("batch", [1, 3, 32])
@pytest.mark.parametrize(
    "fields",
    [{}, {"averageImage": [9, 8, 7], "imageStd": 2, "channelOrder": "BGR"}],
)
def test_each_image_keeps_its_place_in_a_batch(cli, device, fields, batch):
    """An unreadable file shifts the later batches against the arrays that they are read into."""
    net = dagnn.DagNN()
    net.addLayer("relu", dagnn.ReLU(leak=1), "x", "y")
    net.meta.normalization = {"white": 255, "imageSize": [6, 5, 3], **fields}
    vlnn.save(net, "net.mat")
    shapes = [(6, 5, 3), (9, 30, 3), (30, 9)] * 4
    images = [picture(f"in/{k:02}.png", shape, k) for k, shape in enumerate(shapes)]
    Path("in/04.png").write_bytes(b"no image")
    del images[4]
    options = ["--size", "6x5", "--batch", batch, "--device", device.name, "--save", "y.npz"]
    outcome = cli("run", "net.mat", "in", *options)
    assert (outcome.code, outcome.err.count("error:")) == (1, 1), outcome.err
    assert_array_equal(np.load("y.npz")["y"], vlnn.preprocess(net, images))


def test_several_inputs(cli):
    net = dagnn.DagNN()
    net.addLayer("sum", dagnn.Sum(), ["left", "right"], "y")
    vlnn.save(net, "net.mat")
    left = [picture(f"l/{name}.png", seed=k) for k, name in enumerate("abc")]
    right = picture("r/a.bmp", seed=7)
    np.save("r/b.npy", np.full((12, 10), 0.5))
    picture("r/z.png")
    options = ["--white", 255, "--save", "y.npz", "--force"]
    assert "--input right=FILE" in cli("run", "net.mat", "l", *options, "--var", "y").err

    outcome = cli("run", "net.mat", "--input", "right=r", "--input", "left=l", *options)
    assert outcome.code == 1
    assert "l/c.png: 0 files are named r/c.*" in outcome.err.replace(os.sep, "/")
    assert "skipped r/z.png" in outcome.err.replace(os.sep, "/")
    want = np.stack([left[0] + right.astype(int), left[1] + 0.5], axis=2)
    assert_array_equal(np.load("y.npz")["y"][:, :, 0], want)

    assert cli("run", "net.mat", "l", "--input", "right=r/a.bmp", *options).code == 0
    assert_array_equal(np.load("y.npz")["y"][:, :, 0], np.dstack(left) + right[..., None] * 1.0)


def test_regions_are_resized_with_their_image(cli):
    net = recorded.load("fast_rcnn")
    net.meta.normalization = {"imageSize": [9, 9, 3], "cropSize": 9 / 24, "averageImage": 100}
    vlnn.save(net, "net.mat")
    image = picture("a.png", (12, 15, 3))
    np.save("boxes.npy", np.array([[1, 1, 1, 6, 5], [1, 4, 3, 15, 12]]).T)
    assert "--input rois=FILE" in cli("run", "net.mat", "a.png").err
    options = ["--input", "rois=boxes.npy", "--var", "scores", "--save", "y.npz"]
    assert cli("run", "net.mat", "a.png", *options).code == 0
    doubled = np.float32([[1, 1, 1, 11, 9], [1, 7, 5, 29, 23]]).T
    net.eval({"input": imresize(np.float32(image), 2) - 100, "rois": doubled}, outputs="scores")
    assert_allclose(np.load("y.npz")["scores"], net.vars["scores"].value, rtol=1e-4, strict=True)


def test_without_moments_an_image_does_not_depend_on_its_neighbours(cli):
    gain = np.ones((1, 1), np.float32)
    vlnn.save({"layers": [{"type": "bnorm", "weights": [gain, gain * 0]}]}, "net.mat")
    image = picture("in/a.png")
    imwrite(image // 4, "in/b.png")
    words = ["run", "net.mat", "in", "--white", 255]
    assert cli(*words, "--save", "y.npz").code == 0
    assert_allclose(
        np.load("y.npz")["x1"][:, :, 0, 0], (image - image.mean()) / image.std(), atol=1e-4
    )
    for options in (["--mode", "test"], ["--size", 1], ["--tile", 4]):
        outcome = cli(*words, *options)
        assert outcome.code == 1
        assert "moments" in outcome.err


def test_both_branches_of_a_tracker_keep_their_sizes(cli, models):
    picture("z.png", (47, 47, 3)), picture("x.png", (63, 63, 3))
    options = ["--var", "br1_out", "--var", "br2_out", "--white", 255, "--json"]
    outcome = cli("run", models / "cfnet-conv2.mat", "z.png", "--input", "instance=x.png", *options)
    sizes = [output["size"] for output in outcome.json["images"][0]["outputs"].values()]
    assert sizes == [[5, 5, 32], [9, 9, 32]]


@pytest.mark.parametrize(
    "text", ["9,8,7", "[9 8 7]", " (9.0, 8.0, 7.0) ", "[9; 8; 7]", "9e0  8\t7"]
)
def test_a_mean_however_it_is_typed(cli, text):
    vlnn.save({"layers": [{"type": "relu", "leak": 1}]}, "net.mat")
    image = picture("a.png", (4, 4, 3))
    assert cli("run", "net.mat", "a.png", "--mean", text, "--save", "y.npz").code == 0
    assert_array_equal(np.load("y.npz")["x1"][..., 0], image - [9, 8, 7])


def test_hundreds_of_files_keep_their_order_and_their_own_results(cli, digits):
    sources = sorted(Path("mes chiffres é").iterdir())
    shown = np.random.default_rng(0).integers(5, size=300)
    Path("many").mkdir()
    for k, digit in enumerate(shown):
        Path(f"many/{k:03}.png").write_bytes(sources[digit].read_bytes() if k != 170 else b"?")
    outcome = cli("run", DIGITS, "many", "--json")
    records = outcome.json["images"]
    assert [Path(record["file"]).stem for record in records] == [f"{k:03}" for k in range(300)]
    assert outcome.code == 1
    assert "170.png" in records.pop(170)["error"]
    names = [record["outputs"]["prob"]["top"][0]["name"] for record in records]
    assert names == [digits[digit] for digit in np.delete(shown, 170)]
