import shlex
from pathlib import Path

import vlnn


def test_the_manual_explains_every_error():
    page = (Path(__file__).parents[1] / "docs" / "errors.md").read_text("utf-8")
    errors = [name for name in vlnn.__all__ if name.endswith(("Error", "Warning"))]
    assert len(errors) > 10
    assert [name for name in errors if f"{name}`" not in page] == []


def test_the_replay_command_in_a_message_can_be_pasted():
    error = vlnn.NonFiniteError("NaN")
    error.capture = Path("/my runs/it's (1)/iteration-7.mat")
    assert shlex.split(str(error).partition("again: ")[2]) == ["vlnn", "replay", str(error.capture)]
