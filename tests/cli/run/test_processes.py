"""A long folder is read in forked processes. Here every folder counts as long."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vlnn
from matlab_compat import imwrite
from tests.cli.run.test_run import picture
from vlnn import dagnn
from vlnn.cli.run import read_ahead
from vlnn.cli.run.inputs import Reader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its readers")

COUNT, UNREADABLE = 70, 33


@pytest.fixture
def folder(cli, monkeypatch):
    """Writes net.mat and in/. Gives what the network should get."""
    monkeypatch.setattr(read_ahead, "_IMAGES_FOR_PROCESSES", 1)
    monkeypatch.setattr(read_ahead, "_THREADS_FOR_PROCESSES", 1)
    net = dagnn.DagNN()
    net.addLayer("relu", dagnn.ReLU(leak=1), "x", "y")
    net.meta.normalization = {"white": 255, "imageSize": [6, 5, 3], "averageImage": [9, 8, 7]}
    vlnn.save(net, "net.mat")
    shapes = [(6, 5, 3), (9, 30, 3), (30, 9)]
    images = [picture(f"in/{k:02}.png", shapes[k % 3], k) for k in range(COUNT)]
    images[5] = images[5] * np.uint16(257)
    imwrite(images[5], "in/05.png")
    Path(f"in/{UNREADABLE}.png").write_bytes(b"no image")
    del images[UNREADABLE]
    return vlnn.preprocess(net, images)


@pytest.fixture
def readers(folder, monkeypatch):
    """Gives the process that read each file last."""
    attempt = Reader.attempt

    def noted(self, item, *out):
        Path(f"{item.file.stem}.pid").write_text(str(os.getpid()))
        return attempt(self, item, *out)

    monkeypatch.setattr(Reader, "attempt", noted)
    return lambda: [int(Path(f"{k:02}.pid").read_text()) for k in range(COUNT)]


def check(cli, wanted, *options):
    outcome = cli("run", "net.mat", "in", "--size", "6x5", "--save", "y.npz", *options)
    assert (outcome.code, outcome.err.count("error:")) == (1, 1), outcome.err
    assert f"{UNREADABLE}.png" in outcome.err
    assert_array_equal(np.load("y.npz")["y"], wanted)


@pytest.mark.parametrize("batch", [1, 11, 32, 300])
def test_processes_give_the_same_pixels_and_errors_and_then_end(
    cli, folder, readers, device, batch
):
    check(cli, folder, "--batch", batch, "--device", device.name)
    assert os.getpid() not in readers()
    assert not any(Path(f"/proc/{pid}").exists() for pid in readers())


def test_images_are_written_in_the_depth_of_their_files(cli, folder):
    cli("run", "net.mat", "in", "--size", "6x5", "--out", "forked")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(read_ahead, "_IMAGES_FOR_PROCESSES", COUNT + 1)
        cli("run", "net.mat", "in", "--size", "6x5", "--out", "plain")
    forked, plain = (
        {file.name: file.read_bytes() for file in Path(name).iterdir()}
        for name in ("forked", "plain")
    )
    assert forked == plain
    assert (forked["04.png"][24], forked["05.png"][24]) == (8, 16)


def test_a_process_that_is_killed_loses_no_image(cli, folder, readers, monkeypatch):
    attempt, parent = Reader.attempt, os.getpid()

    def dying(self, item, *out):
        if item.file.stem == "20" and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return attempt(self, item, *out)

    monkeypatch.setattr(Reader, "attempt", dying)
    check(cli, folder)
    assert readers()[20] == parent != readers()[1]


def test_threads_read_if_the_system_refuses_to_fork(cli, folder, readers, monkeypatch):
    def refuse():
        raise OSError(errno.EAGAIN, "no more processes")

    monkeypatch.setattr(os, "fork", refuse)
    check(cli, folder)
    assert set(readers()) == {os.getpid()}


def test_the_processes_end_when_their_parent_is_killed():
    program = """
import os, numpy as np
from vlnn.cli.run.processes import Processes
processes = Processes()
processes.start(3, lambda index, out: index, (2, 1), np.dtype(float))
print(processes.read(range(4, 6), np.empty((2, 1))), flush=True)
os.kill(os.getpid(), 9)
"""
    # The output ends only when no child has it open.
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGKILL, b"[4, 5]\n", b"")
