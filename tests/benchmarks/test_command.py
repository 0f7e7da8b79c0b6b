import json

import pytest

import vlnn

pytest.importorskip("torch")

from benchmarks import __main__ as command
from benchmarks import networks

ROW = "googlenet 7x7x48x8 5x5x48x128"


@pytest.fixture
def benchmark(tmp_path):
    def run(*arguments):
        path = tmp_path / "figures.json"
        code = command.main(
            [*arguments, "--device", "cpu", "--seconds", "0.01", "--json", str(path)]
        )
        return code, json.loads(path.read_text())["rows"]

    return run


def test_a_chosen_row_is_checked_timed_and_saved(benchmark, capsys):
    code, rows = benchmark("convolutions", "--only", ROW)
    assert code == 0
    assert [row["what"] for row in rows] == ["forward", "backward"]
    for row in rows:
        assert 0 < row["error"] < 1e-6
        assert row["ratio"] == row["theirs"] / row["ours"]
    assert capsys.readouterr().out.count(ROW) == 2


def test_a_wrong_answer_fails_the_run(benchmark, monkeypatch, capsys):
    relu = vlnn.vl_nnrelu
    monkeypatch.setattr(vlnn, "vl_nnrelu", lambda x: relu(x, leak=0.001))
    code, rows = benchmark("calls", "--only", "relu")
    assert (code, rows[0]["wrong"]) == (1, True)
    assert "WRONG" in capsys.readouterr().out


def test_a_row_that_raises_does_not_end_the_run(benchmark, monkeypatch):
    monkeypatch.setattr(vlnn, "vl_nnrelu", lambda x: 1 / 0)
    code, (failed, following) = benchmark("calls", "--only", "relu|pool")
    assert code == 1
    assert "ZeroDivisionError" in failed["failure"]
    assert not following["wrong"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "image"),
    [("googlenet", (224, 224, 3)), ("dncnn", (24, 20, 1)), ("resnet50", (224, 224, 3))],
)
def test_the_rival_computes_the_same_network(benchmark, monkeypatch, name, image):
    small = networks.NETWORKS[name]._replace(image=image, cpu_batch=1)
    monkeypatch.setitem(networks.NETWORKS, name, small)
    monkeypatch.setattr(command.Bench, "time", lambda self, calls, *_: dict.fromkeys(calls, 1))
    code, rows = benchmark("inference", "training", "--only", name)
    assert (code, len(rows)) == (0, 2)
