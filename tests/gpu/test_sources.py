"""The CUDA sources compile, and the names that the code uses exist in the real CuPy."""

import ast
import importlib
import re
import sys
from types import SimpleNamespace

import pytest
from gpu.cases import HARD_CASES, networks
from support import ROOT

from paddle_netop.engine.runtime.runner import Run, Settings
from paddle_netop.kernels.devices import open_device

pytestmark = pytest.mark.cuda

CUPY_OPTIONS = ("--std=c++17", "-ftz=true", "--device-as-default-execution-space")
"""What CuPy adds when it compiles a RawKernel."""


def launched(stand_in, monkeypatch, dtype):
    """The source and the name of each kernel that the hard cases launch."""
    launches = set()
    recorder = SimpleNamespace(launch=lambda source, name, *_: launches.add((source, name)))
    monkeypatch.setattr(stand_in.card, "harness", recorder)
    for kind in HARD_CASES:
        for network in networks(kind, HARD_CASES):
            for fetch in ((), [f"{next(iter(network.variables))}@GRAD"]):
                settings = Settings(open_device("gpu"), dtype)
                Run(network.with_backward(), {}, settings, fetch).step()
    return launches


def test_the_hard_cases_launch_every_kernel(stand_in, monkeypatch):
    files = (ROOT / "kernels" / "cuda").glob("*.*")
    written = {name for f in files for name in re.findall(r"^KERNEL (\w+)", f.read_text(), re.M)}
    assert {name for _, name in launched(stand_in, monkeypatch, "float32")} == written


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nvrtc_compiles_every_source(stand_in, monkeypatch, dtype, architecture):
    from cupy_backends.cuda.libs import nvrtc

    sources = {source for source, _ in launched(stand_in, monkeypatch, dtype)}
    monkeypatch.setitem(sys.modules, "cupy", stand_in.real)  # NVRTC's loader may import it
    for source in sources:
        program = nvrtc.createProgram(source, "kernel.cu", (), ())
        try:
            nvrtc.compileProgram(program, (*CUPY_OPTIONS, f"-arch={architecture}"))
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        ptx = nvrtc.getPTX(program).decode()
        nvrtc.destroyProgram(program)
        assert "callprototype" not in ptx, "a function was called through a pointer"
        if dtype == "float32":
            assert not re.search(r"\b(add|sub|mul|fma|div)\.[\w.]*f64", ptx), "double arithmetic"


def dotted(node):
    if isinstance(node, ast.Attribute):
        return [*dotted(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else ""]


def uses_of_xp():
    """Each `xp.name` in the source, run or not, with the keywords that it is called with."""
    for folder in ("kernels", "engine", "cli"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                is_call = isinstance(node, ast.Call)
                names = dotted(node.func if is_call else node)
                if "xp" in names[:-1]:
                    keywords = [k.arg for k in node.keywords if k.arg] if is_call else []
                    yield f"{path.name}:{node.lineno}", names[names.index("xp") + 1 :], keywords


def test_every_name_and_keyword_is_in_cupy():
    signature_of = importlib.import_module("gpu.stand_in").signature_of
    uses, missing = list(uses_of_xp()), []
    for place, names, keywords in uses:
        try:
            found = importlib.import_module("cupy")
            for name in names:
                found = getattr(found, name)
            if keywords:
                signature_of(found).bind_partial(**dict.fromkeys(keywords))
        except (AttributeError, TypeError) as error:
            missing.append(f"{place}: {error}")
    assert len(uses) > 100
    assert missing == []
