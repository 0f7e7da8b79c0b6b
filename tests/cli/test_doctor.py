import numpy as np

import vlnn
from tests.devices import gpu_kind
from vlnn.cli import doctor


def test_it_reports_and_tests_each_device(cli):
    outcome = cli("doctor", "--json")
    report = outcome.json
    assert outcome.code == 0
    assert (report["versions"]["vlnn"], report["versions"]["numpy"]) == (
        vlnn.__version__,
        np.__version__,
    )
    assert list(report["tests"]) == (["cpu", "gpu"] if gpu_kind() else ["cpu"])
    assert all(test["passed"] for test in report["tests"].values())
    assert len(report["gpu"]["convolution" if gpu_kind() else "reason"]) > 20


def test_a_wrong_answer_fails_the_self_test(cli, monkeypatch):
    monkeypatch.setattr(doctor, "vl_nnrelu", lambda y: y * np.float32("nan"))
    outcome = cli("doctor")
    assert outcome.code == 1
    assert "CPU self-test" in outcome.out
    assert "FAILED" in outcome.out


def test_it_says_when_the_cache_cannot_be_written(cli, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VLNN_CACHE", str(tmp_path / "file" / "cache"))
    outcome = cli("doctor", "--no-test")
    assert outcome.code == 0
    assert "not writable" in outcome.out
    assert "self-test" not in outcome.out


def test_it_names_what_is_missing(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(
        doctor, "installed_version", lambda name: None if name == "onnxruntime" else "1"
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    report = cli("doctor", "--no-test").out
    assert 'onnx 1, onnxruntime missing (to add it: pip install ".[onnx]")' in report
    assert 'pip install ".[plot]"' not in report
    assert "missing (it draws" in report
