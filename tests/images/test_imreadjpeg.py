import gc
import time
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import vlnn
from matlab_compat import imread, imresize, imwrite
from vlnn import vl_imreadjpeg
from vlnn.images import imreadjpeg, parallel


@pytest.fixture
def files(tmp_path):
    """A colour JPEG, a grey JPEG and a colour PNG, of different sizes."""
    random = np.random.default_rng(0)
    shapes = {"a é.jpg": (30, 40, 3), "b.jpg": (25, 20), "c.png": (24, 24, 3)}
    for name, shape in shapes.items():
        imwrite(random.integers(0, 256, shape, np.uint8), tmp_path / name)
    return [tmp_path / name for name in shapes]


@pytest.fixture
def ruler(tmp_path):
    """100 x 200, with each pixel's row in red and its column in green."""
    rows, columns = np.indices((100, 200), np.uint8)
    imwrite(np.dstack([rows, columns, rows * 0]), tmp_path / "ruler.png")
    return tmp_path / "ruler.png"


def spans(packed):
    """The height and width that each crop of the ruler covers, from the slope in its middle."""
    heights = (packed[7, 5, 0] - packed[2, 5, 0]) * 2
    widths = (packed[5, 7, 1] - packed[5, 2, 1]) * 2
    return heights, widths


def test_reads_what_imread_reads(files):
    for got, file in zip(vl_imreadjpeg(files, "NumThreads", 3), files, strict=True):
        assert_array_equal(got, imread(file).astype(np.float32), strict=True)


@pytest.mark.parametrize("method", ["box", "bilinear", "bicubic", "lanczos2", "lanczos3"])
def test_resizes_as_imresize_does_inside_the_border(files, method):
    (got,) = vl_imreadjpeg(files[:1], resize=[17, 53], cropAnisotropy=0, interpolation=method)
    want = imresize(imread(files[0]).astype(float), [17, 53], method)
    assert_allclose(got[4:-4, 4:-4], want[4:-4, 4:-4], atol=2e-4)


def test_the_border_repeats_its_last_pixel(tmp_path):
    imwrite(np.uint8([[0, 128, 0, 0]]), tmp_path / "a.png")
    (got,) = vl_imreadjpeg(
        [tmp_path / "a.png"], resize=[1, 8], cropAnisotropy=0, interpolation="bicubic"
    )
    assert got[0, 0] == -9  # 128 * cubic(1.25); a mirror would add 128 * cubic(1.75)


def test_one_number_sets_the_shorter_side(files):
    shapes = [image.shape for image in vl_imreadjpeg(files, "Resize", 10)]
    assert shapes == [(10, 13, 3), (13, 10), (10, 10, 3)]


def test_the_default_crop_is_central_and_keeps_the_aspect(ruler):
    whole = imread(ruler)
    assert_array_equal(vl_imreadjpeg([ruler], resize=[100, 100])[0], whole[:, 50:150])
    assert_array_equal(
        vl_imreadjpeg([ruler], resize=[50, 50], cropSize=0.5)[0], whole[25:75, 75:125]
    )


def test_random_crops_cover_their_ranges(ruler):
    vlnn.rng(0)
    options = {"resize": [10, 10], "pack": True}
    heights, widths = spans(*vl_imreadjpeg([ruler] * 60, cropSize=[0.4, 0.8], **options))
    assert_allclose(heights, widths, atol=1)
    assert 39 < heights.min() < 48 < 75 < heights.max() < 81

    heights, widths = spans(*vl_imreadjpeg([ruler] * 60, cropAnisotropy=[0.5, 2], **options))
    assert 0.49 < min(widths / heights) < 0.6 < 1.7 < max(widths / heights) < 2.01

    (packed,) = vl_imreadjpeg([ruler] * 60, "CropLocation", "random", resize=[100, 100], pack=True)
    assert 0 <= packed[0, 0, 1].min() < 15 < 85 < packed[0, 0, 1].max() <= 100


def test_flip_mirrors_about_half(ruler):
    vlnn.rng(0)
    images = vl_imreadjpeg([ruler] * 40, "Flip")
    mirrored = sum(np.array_equal(image, imread(ruler)[:, ::-1]) for image in images)
    unchanged = sum(np.array_equal(image, imread(ruler)) for image in images)
    assert mirrored + unchanged == 40
    assert 10 < mirrored < 30


@pytest.mark.parametrize("shape", [(), (3, 1), (1, 1, 3), (8, 6, 3)])
def test_pack_expands_grey_and_subtracts_the_average(files, device, shape):
    average = np.random.default_rng(0).uniform(0, 255, shape)
    options = {"resize": [8, 6], "gpu": device.name == "gpu"}
    (packed,) = vl_imreadjpeg(files, "Pack", "SubtractAverage", average, **options)
    assert isinstance(packed, vlnn.gpuArray) == options["gpu"]
    assert (packed.shape, packed.dtype) == ((8, 6, 3, 3), np.float32)
    for k, image in enumerate(vl_imreadjpeg(files, resize=[8, 6])):
        want = np.atleast_3d(image) - (average.ravel() if average.size <= 3 else average)
        assert_allclose(vlnn.gather(packed)[..., k], np.broadcast_to(want, (8, 6, 3)), atol=1e-4)


@pytest.mark.parametrize(("option", "axes"), [("contrast", (0, 1)), ("saturation", 2)])
def test_contrast_and_saturation_scale_about_a_mean(files, option, axes):
    vlnn.rng(0)
    plain = imread(files[2]).astype(float)
    mean = plain.mean(axes, keepdims=True)
    gains = []
    for image in vl_imreadjpeg(files[2:] * 30, option, 0.5):
        gains.append((image - mean).std() / (plain - mean).std())
        assert_allclose(image, mean + gains[-1] * (plain - mean), atol=1e-3)
    assert 0.5 <= min(gains) < 0.7 < 1.3 < max(gains) <= 1.5


def test_brightness_shifts_along_the_columns_of_its_matrix(files):
    vlnn.rng(0)
    direction = np.array([10, 20, -30])
    images = vl_imreadjpeg(files[2:] * 50, brightness=np.outer(direction, [0, 1, 0]))
    draws = np.array([(image - imread(files[2])).mean((0, 1)) for image in images]) / direction
    assert_allclose(draws, draws[:, :1].repeat(3, axis=1), atol=1e-4)
    assert 0.7 < draws.std() < 1.3


def test_the_seed_alone_decides_the_draws(files):
    options = {"resize": [8, 8], "pack": True, "flip": True, "cropSize": [0.3, 1], "contrast": 0.3}
    results = []
    for seed, threads in [(1, 1), (1, 4), (2, 1)]:
        vlnn.rng(seed)
        results += vl_imreadjpeg(files * 4, numThreads=threads, **options)
    assert_array_equal(results[0], results[1])
    assert not np.array_equal(results[0], results[2])


def test_prefetched_images_go_to_the_next_call_for_those_files(files):
    assert vl_imreadjpeg(files, "Prefetch", "Resize", [5, 5]) is None
    assert vl_imreadjpeg(files)[0].shape == (5, 5, 3)
    assert vl_imreadjpeg(files)[0].shape == (30, 40, 3)

    vl_imreadjpeg(files, prefetch=True, resize=[5, 5])
    assert vl_imreadjpeg(files, resize=[6, 6])[0].shape == (6, 6, 3)
    vl_imreadjpeg(files, prefetch=True)
    assert len(vl_imreadjpeg(files[:2])) == 2


def test_an_unreadable_file_costs_only_its_own_image(files):
    files[1].write_text("not an image")
    with pytest.warns(vlnn.VlnnWarning, match="b.jpg"):
        images = vl_imreadjpeg(files)
    assert [image is None for image in images] == [False, True, False]
    with pytest.raises(vlnn.Error, match=r"b\.jpg"):
        vl_imreadjpeg(files, resize=[4, 4], pack=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pack": True, "resize": 8}, "one size"),
        ({"resize": [8, 8, 3]}, "1 or 2"),
        ({"cropSize": [0.9, 0.5]}, "smallest, largest"),
        ({"contrast": 2}, r"\[0, 1\]"),
        ({"cropLocation": "centre"}, "'center'"),
        ({"subtractAverage": np.ones((4, 4, 3)), "resize": [5, 5]}, r"\(4, 4, 3\)"),
    ],
)
def test_refusals(files, options, message):
    with pytest.raises(vlnn.ArgumentError, match=message):
        vl_imreadjpeg(files, **options)


def test_an_average_must_be_numbers(files):
    with pytest.raises(vlnn.DataTypeError, match="subtractAverage"):
        vl_imreadjpeg(files, subtractAverage="imagenet")


def test_any_number_of_threads_will_do(files):
    assert_array_equal(vl_imreadjpeg(files, numThreads=np.inf)[0], vl_imreadjpeg(files)[0])


def test_one_name_is_not_a_list():
    with pytest.raises(vlnn.ArgumentError, match="list of file names"):
        vl_imreadjpeg("a.jpg")


def test_a_photograph_is_the_same_way_up_as_in_preprocess(files):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(imread(files[0])).save(files[0], exif=exif)
    net = {"layers": [{"type": "relu"}]}
    (got,) = vl_imreadjpeg(files[:1])
    assert_array_equal(got, np.rot90(imread(files[0]), -1))
    assert_array_equal(got, vlnn.preprocess(net, files[0], white=255))


def test_a_grey_image_less_a_colour_has_three_channels(files):
    (got,) = vl_imreadjpeg(files[1:2], subtractAverage=[1, 2, 3])
    assert_array_equal(got, imread(files[1])[..., None] - np.float32([1, 2, 3]))


def test_packed_batches_share_no_memory(tmp_path, device):
    files = [str(tmp_path / f"{level}.png") for level in range(3)]
    for level, file in enumerate(files):
        imwrite(np.full((4, 4, 3), level, np.uint8), file)
    options = {"resize": [4, 4], "pack": True, "gpu": device.name == "gpu"}
    batches = [vlnn.vl_imreadjpeg(some, **options)[0] for some in (files[1:], files[:1], files)]
    assert [vlnn.gather(batch)[0, 0, 0].tolist() for batch in batches] == [[1, 2], [0], [0, 1, 2]]


@pytest.mark.parametrize("room", [5000, 1 << 20], ids=["some", "all"])
def test_planning_ahead_changes_no_image_and_no_warning(files, tmp_path, monkeypatch, room):
    monkeypatch.setattr(imreadjpeg, "_BYTES_READ_AHEAD", room)
    monkeypatch.setattr(parallel, "_HEAD_START_ITEMS", 1000)
    monkeypatch.setattr(parallel, "_HEAD_START_SECONDS", 60)
    random, whole = np.random.default_rng(2), files[0].read_bytes()
    for k in range(150):
        data = bytearray(whole)
        data[random.integers(150, 200) if k % 2 else random.integers(len(data))] = k // 2
        files.append(tmp_path / f"{k}.jpg")
        files[-1].write_bytes(data)
    files += [tmp_path / "absent.jpg", files[0]]
    options = {"resize": 9, "cropSize": [0.5, 1], "flip": True, "brightness": 9, "contrast": 0.5}

    def outcome(prefetch):
        vlnn.rng(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if prefetch:  # which leaves everything to the threads
                vl_imreadjpeg(files, prefetch=True, **options)
            images = vl_imreadjpeg(files, **options)
        contents = [None if image is None else (image.shape, image.tobytes()) for image in images]
        return contents, [str(warning.message) for warning in caught]

    contents, messages = outcome(prefetch=False)
    assert (contents, messages) == outcome(prefetch=True)
    assert 5 < len(messages) < 100


def test_a_batch_that_is_uploaded_in_parts_is_whole(files, device, monkeypatch):
    monkeypatch.setattr(parallel, "_POLL_SECONDS", 1e-5)
    options = {"resize": [80, 80], "pack": True}
    (batch,) = vl_imreadjpeg(files * 20, gpu=device.name == "gpu", **options)
    (three,) = vl_imreadjpeg(files, **options)
    assert_array_equal(vlnn.gather(batch), np.tile(three, 20))


def test_a_dropped_batch_is_freed_without_the_cycle_collector(files):
    gc.disable()
    try:
        memory = weakref.ref(vl_imreadjpeg(files, resize=[4, 4], pack=True)[0].base)
        time.sleep(0.05)  # for the threads to let go
        assert memory() is None
    finally:
        gc.enable()
