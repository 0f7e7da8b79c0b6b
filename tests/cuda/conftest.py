import pytest

from tests.devices import gpu_kind


@pytest.fixture
def any_gpu():
    if gpu_kind() is None:
        pytest.skip("needs a GPU, or NUMBA_ENABLE_CUDASIM=1")


@pytest.fixture
def dry():
    """The module that fakes a GPU, where kernels can be declared and compiled."""
    pytest.importorskip("numba_cuda")
    if gpu_kind() == "simulated":
        pytest.skip("the simulator replaces the compiler")
    from tests.cuda import dry

    return dry


@pytest.fixture
def dry_h100(dry):
    with dry.dry_gpu() as driver:
        yield driver
