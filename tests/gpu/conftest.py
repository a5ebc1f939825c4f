import importlib
import sys

import pytest

from paddle_netop.kernels.devices import open_device
from paddle_netop.kernels.errors import InputError


@pytest.fixture(scope="session")
def harness(tmp_path_factory):
    from gpu.harness import Harness

    return Harness(tmp_path_factory.mktemp("harness"))


@pytest.fixture
def stand_in(monkeypatch, harness):
    """The stand-in's module, with `import cupy` giving the stand-in."""
    module = importlib.import_module("gpu.stand_in")  # imports the real CuPy, so it comes first
    monkeypatch.setitem(sys.modules, "cupy", module.cupy)
    monkeypatch.setattr(module.card, "harness", harness)
    monkeypatch.setattr(module.card, "current", 0)
    monkeypatch.delenv("CUPY_TF32", raising=False)
    module.traffic.clear()
    return module


@pytest.fixture(
    params=[
        pytest.param("stand-in", marks=pytest.mark.cuda),
        pytest.param("hardware", marks=pytest.mark.gpu),
    ]
)
def gpu(request):
    """One test body serves both the stand-in and a real card."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
        return open_device("gpu")
    try:
        return open_device("gpu")
    except InputError as error:
        pytest.skip(str(error))
