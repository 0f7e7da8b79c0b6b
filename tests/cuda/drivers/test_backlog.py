"""Driver calls wait, in order, while a network's first pass collects its kernels."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from vlnn.cuda.drivers.backlog import Backlog


@pytest.fixture
def events():
    return []


@pytest.fixture
def backlog(events):
    return Backlog(events.extend)


def test_kernels_compile_together_and_then_the_calls_follow_in_order(backlog, events):
    with backlog.holding():
        backlog.submit(events.append, "early")
        for name in "ab":
            assert backlog.postpone_compiling(f"compile {name}")
            backlog.submit(events.append, name)
        assert events == ["early"]
    assert events == ["early", "compile a", "compile b", "a", "b"]
    assert not backlog.postpone_compiling("compile c")


def test_another_thread_does_not_overtake(backlog, events):
    with backlog.holding(), ThreadPoolExecutor(1) as other:
        backlog.postpone_compiling("compile")
        backlog.submit(events.append, "first")
        other.submit(backlog.submit, events.append, "second").result()
        assert events == ["compile", "first", "second"]


def test_held_frees_do_not_pile_up(backlog, events):
    with backlog.holding():
        backlog.postpone_compiling("compile")
        backlog.submit(events.append, "free")
        backlog.note_allocation(3 << 30)
        assert events == ["compile", "free"]


def test_after_ctrl_c_no_call_is_lost(backlog, events):
    with pytest.raises(KeyboardInterrupt), backlog.holding():
        backlog.postpone_compiling("compile")
        backlog.submit(events.append, "first")
        raise KeyboardInterrupt
    backlog.submit(events.append, "second")
    assert events == ["compile", "first", "second"]


FIRST_PASSES = """
import sys, vlnn
from tests.debug import networks
from tests.devices import GPU
net, inputs = networks.residual(), networks.batch(GPU)
net.move("gpu")
results = []
for _ in range(2):
    net.eval(inputs, networks.SEED)
    results.append([vlnn.gather(param.der).tobytes() for param in net.params])
sys.exit(results[0] != results[1])
"""


@pytest.mark.gpu
def test_a_pass_that_was_held_back_gives_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("VLNN_CACHE", str(tmp_path))
    monkeypatch.setenv("VLNN_THREADS", "4")
    subprocess.run([sys.executable, "-c", FIRST_PASSES], cwd=Path(__file__).parents[3], check=True)


LONG_CHAIN = """
import sys, numpy as np, vlnn
from tests.dagnn.networks import build
net = build(*[(f"layer{k}", vlnn.dagnn.Sigmoid()) for k in range(16)])
net.eval({"input": vlnn.gpuArray(np.zeros((512, 512, 64), np.float32))})
memory = vlnn.gpu_memory()
sys.exit(memory.held > 2 * memory.peak)
"""


@pytest.mark.gpu
def test_the_pool_gives_back_what_it_took_while_frees_were_held_back(tmp_path, monkeypatch):
    monkeypatch.setenv("VLNN_CACHE", str(tmp_path))
    subprocess.run([sys.executable, "-c", LONG_CHAIN], cwd=Path(__file__).parents[3], check=True)
