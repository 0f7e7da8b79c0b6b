"""Imports point one way: down the list in docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TIERS = [
    ["cli"],
    ["debug", "export", "solver"],
    ["train"],
    ["images", "formats", "footprint"],
    ["simplenn"],
    ["dagnn"],
    ["ops"],
    ["cuda"],
    ["cpu"],
    ["kernels"],
    ["base", "data"],
]
DEPTH = {part: depth for depth, tier in enumerate(TIERS) for part in tier}
# DagNN.loadobj, saveobj and fromSimpleNN are MatConvNet's, and so must be methods.
LATE = {("dagnn/network.py", "formats"), ("dagnn/network.py", "simplenn")}


def imported(path):
    """The full name of all that a file imports, in functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", [part for part in DEPTH if part != "data"])
def test_a_part_imports_only_from_those_below_it(part):
    package = ROOT / "vlnn"
    files = [*(package / part).rglob("*.py"), *package.glob(f"{part}.py")]
    assert files
    upward = set()
    for path in files:
        for name in imported(path):
            top, other, *_ = [*name.split("."), "the whole package"]
            if top == "vlnn" and other != part and DEPTH.get(other, -1) <= DEPTH[part]:
                upward.add((path.relative_to(package).as_posix(), other))
    assert upward == (LATE if part == "dagnn" else set())


def test_every_part_is_in_the_list():
    parts = {path.parent.name for path in (ROOT / "vlnn").glob("*/__init__.py")}
    assert parts <= set(DEPTH)


def test_matlab_compat_knows_nothing_of_vlnn():
    names = {name for path in (ROOT / "matlab_compat").rglob("*.py") for name in imported(path)}
    assert not [name for name in names if name.split(".")[0] == "vlnn"]


def test_importing_vlnn_loads_no_heavy_or_optional_library():
    code = "import sys, vlnn; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split())
    heavy = {
        "numba",
        "scipy",
        "h5py",
        "PIL",
        "matplotlib",
        "onnx",
        "mpi4py",
        "torch",
        "cupy",
        "jax",
    }
    assert not loaded & heavy
