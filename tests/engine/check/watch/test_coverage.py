"""A pass covers what it says: which calls are kept, and the rows for what went unchecked."""

import multiprocessing
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import custom

from paddle_netop.engine import InputError, gradcheck, watch
from paddle_netop.engine.check.frameworks.versions import guards_ignore_modes
from paddle_netop.engine.check.watch.recorder import Recorder
from paddle_netop.engine.check.watch.session import recording

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")
sine = custom(torch.sin, lambda _, x, dy: dy * x.cos())


def leaf(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def verdicts(report):
    return {check.type: check.verdict for check in report.checks}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_each_module_has_a_call_checked_and_the_row_says_how_many():
    wrong_if_sorted = custom(torch.sin, lambda _, x, dy: dy * x.cos() * (1 + (x[0] < x[-1])))
    layers = torch.nn.ModuleList(Calling(wrong_if_sorted) for _ in range(6))
    x = torch.linspace(1, -1, 8, requires_grad=True)

    class Net(torch.nn.Module):
        def forward(self):
            return sum(layer(x.flip(0) if k == 4 else x) for k, layer in enumerate(self.layers))

    (net := Net()).layers = layers
    with watch() as report:
        for _ in range(10):
            net().sum().backward()
    assert (report.verdict, report.checks[0].name) == ("fail", "layers.4")
    assert re.search(r"checked [67] of 60 calls", str(report))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_most_extreme_call_is_checked(sign):
    capped = custom(lambda x: (sign * x).clamp(max=7.0), lambda _, x, dy: sign * dy)
    with watch() as report:
        for step in range(20):
            capped(sign * torch.linspace(-9, 7.4 if step == 10 else 6.5, 40, requires_grad=True))
    assert report.verdict == "fail"


def test_a_later_step_is_checked():
    scaled = custom(lambda x, w: x * w, lambda _, x, w, dy: (dy * w.round(), None))
    w = torch.nn.Parameter(torch.tensor([1.0, 2.0]), requires_grad=False)
    with watch() as report:
        for step in range(12):
            w.data += 0.1 * (step > 4)
            scaled(leaf(2), w)
    assert report.verdict == "fail"


@pytest.mark.parametrize(
    ("pad", "is_kept"),
    [
        (-100, lambda ids: ids >= 0),
        (0, lambda ids: ids > 0),
        (777, lambda ids: ids != 777),
        (False, lambda mask: mask),
        (-np.inf, lambda bias: bias == 0),
    ],
    ids=["label", "zero", "id", "boolean", "additive"],
)
def test_the_first_padding_is_checked(pad, is_kept):
    masked = custom(lambda x, m: x * is_kept(m), lambda _, x, m, dy: (dy, None))
    full = {int: torch.arange(1, 1001, 32)[:24], bool: torch.ones(24) > 0, float: torch.zeros(24)}
    with watch() as report:
        for step in range(12):
            given = full[type(pad)].reshape(2, 12).clone()
            if step == 10:
                given[0, 8:] = pad
            masked(leaf(2, 12), given)
    assert report.verdict == "fail"


@pytest.mark.parametrize(("block", "odd"), [(8, 13), (64, 96)])
def test_a_length_with_a_new_remainder_is_checked_after_many_without(block, odd):
    def backward(_, x, dy):
        return dy * x.cos() * (torch.arange(len(x)) < len(x) // block * block)

    blocked = custom(torch.sin, backward)
    with watch() as report:
        for length in [*range(block, 30 * block, block), odd]:
            blocked(leaf(length))
    assert report.verdict == "fail"


def test_a_call_that_has_diverged_says_nothing():
    with watch() as report:
        for scale in 1, 1e30, np.inf, np.nan:
            sine(leaf(4) * scale)
    assert report


def copies_kept(recorder):
    samples = (x for record in recorder.records.values() for x in record.selection.samples)
    return list({id(array): array for x in samples for array in x.snapshot.arrays}.values())


def test_values_that_many_calls_share_are_copied_once():
    head = custom(lambda x, w: x @ w, lambda _, x, w, dy: (dy @ w.T, None))
    w = torch.nn.Parameter(torch.randn(4, 1000), requires_grad=False)
    with recording(recorder := Recorder()):
        for length in range(2, 20):
            w.data += length == 10  # which changes no version
            head(leaf(length, 4), w)
    assert sum(array.shape == (4, 1000) for array in copies_kept(recorder)) == 2


def test_the_budget_holds_and_a_new_kind_of_call_displaces_another_place():
    layers = torch.nn.Sequential(*(Calling(sine) for _ in range(20)))
    with recording(recorder := Recorder(memory=3.5 * 4096 / 1e9)):
        layers(leaf(1024))
        sine(leaf(1021))
    arrays = copies_kept(recorder)
    assert len(arrays) == 4 and any(len(array) == 1021 for array in arrays)


def test_what_the_budget_leaves_out_is_said():
    layers = torch.nn.Sequential(*(Calling(lambda x: x + 0 * sine(x + 0)) for _ in range(3)))
    with watch(memory=0) as places:
        for seed in 0, 1:
            layers(leaf(64, seed=seed))
    with watch(memory=0) as kinds:
        sine(leaf(64)), sine(leaf(13))
    assert places and "memory budget" in str(places)
    assert kinds.verdict == "inconclusive" and "memory budget" in str(kinds)


@pytest.mark.skipif(not shutil.which("ninja"), reason="it builds an extension")
def test_a_function_in_cpp_has_a_row(tmp_path):
    from torch.utils.cpp_extension import load

    source = """
    #include <torch/csrc/autograd/custom_function.h>
    #include <torch/library.h>
    namespace A = torch::autograd;
    struct Negate : A::Function<Negate> {
      static at::Tensor forward(A::AutogradContext*, at::Tensor x) { return x.neg(); }
      static A::variable_list backward(A::AutogradContext*, A::variable_list dys) { return dys; }
    };
    TORCH_LIBRARY(covered, m) { m.def("negate", [](at::Tensor x) { return Negate::apply(x); }); }
    """
    (tmp_path / "negate.cpp").write_text(source, encoding="utf-8")
    flags = {"is_python_module": False, "extra_cflags": ["-O0"], "build_directory": str(tmp_path)}
    load("covered", [str(tmp_path / "negate.cpp")], **flags)
    with watch() as report:
        torch.ops.covered.negate(sine(leaf(3))).sum().backward()
    assert verdicts(report) == {"Negate": "inconclusive", "Custom": "pass"}


def test_pytorchs_own_nodes_have_none():
    with watch() as report:
        y = sine(leaf(4, 4)).clone()
        y[1] *= 2
        torch.fft.rfft(y.T).abs().sum().backward()
    assert verdicts(report) == {"Custom": "pass"}


def test_a_forward_from_before_the_watch_has_a_row():
    class Early(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, dy: dy)

    y, compiled = Early.apply(leaf(3)), torch.compile(lambda x: 2 * x, backend="aot_eager")
    compiled(y)
    with watch() as report:
        sine(compiled(y)).sum().backward()
    unseen = 2 if guards_ignore_modes(torch) else 1  # or else it is compiled again, in sight
    assert list(verdicts(report).values()) == ["inconclusive"] * unseen + ["pass"]


CHILD = "import os, torch; x = torch.ones(1, requires_grad=True); (2 * x).backward(); os._exit(0)"


def in_a_fork(source):
    (process := multiprocessing.get_context("fork").Process(target=exec, args=[source])).start()
    process.join()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "start", [lambda source: subprocess.run([sys.executable, "-c", source]), in_a_fork]
)
@pytest.mark.parametrize(("source", "verdict"), [(CHILD, "inconclusive"), ("pass", "pass")])
def test_a_child_has_a_row_if_it_runs_a_backward_and_leaves_no_results(start, source, verdict):
    environment = dict(os.environ)
    with watch() as report:
        sine(leaf(3)).sum().backward()
        start(source)
    assert report.verdict == verdict and ("child process" in str(report)) == (source == CHILD)
    assert dict(os.environ) == environment


def test_hooks_that_see_nothing_stop_a_watch_and_leave_gradcheck_its_verdict(monkeypatch):
    from paddle_netop.engine.check.watch import pytorch

    monkeypatch.setattr(pytorch._Watcher, "_attribute", lambda _, lookup, *args: lookup(*args))
    message = rf"PyTorch {re.escape(torch.__version__)} cannot be watched.*2\.7 to"
    with pytest.raises(InputError, match=message), watch():
        pytest.fail("the block ran")
    report = gradcheck(custom(torch.sin, lambda _, x, dy: dy), [leaf(3)])
    assert report.verdict == "fail" and not report.culprits
