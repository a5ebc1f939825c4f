"""Scripts on a stand-in for a GPU, and checks that end their device or their process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, custom

from paddle_netop.engine import gradcheck, watch

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")
on_the_card = pytest.mark.skipif(
    not hasattr(torch._C, "_acc"), reason="this PyTorch has no Python back ends"
)
FUNCTIONS = """\
import os, threading, torch, card
from torch.utils.checkpoint import checkpoint
threads = set()
class Entropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, p, t):
        ctx.save_for_backward(p, t)
        return torch.nn.functional.binary_cross_entropy(p, t, reduction="none")
    @staticmethod
    def backward(ctx, dy):
        p, t = ctx.saved_tensors
        return dy * (p - t) / (p * (1 - p)), None
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        return 2 * x
    @staticmethod
    def backward(ctx, dy):
        threads.add(threading.get_ident())
        return ctx.slope * dy, None
torch.manual_seed(0)
x = (3 * torch.randn(16, 8)).to("card").requires_grad_()
"""


def checks_on_the_card(source, folder, *flags):
    (folder / "train.py").write_text(FUNCTIONS + source, encoding="utf-8")
    command = Path(sys.executable).with_name("paddle-gradcheck"), "script", "train.py", "--json"
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests" / "scripts" / "card")}
    done = subprocess.run([*command, *flags], cwd=folder, env=environment, capture_output=True)
    assert done.returncode in (0, 1, 3), done.stderr.decode()
    return {check["type"]: check for check in json.loads(done.stdout)["checks"]}


def leaf(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).requires_grad_()


@on_the_card
def test_a_checkpoints_pass_on_a_device_thread_is_no_step(tmp_path):
    source = """
for step in range(5):
    y = x
    for _ in range(3):
        y = checkpoint(Scale.apply, y, 2.0, use_reentrant=True, preserve_rng_state=False)
    y.sum().backward()
    assert threading.get_ident() not in threads
"""
    check = checks_on_the_card(source, tmp_path, "--steps", "2")["Scale"]
    assert (check["verdict"], check["calls"]) == ("pass", 6)


@on_the_card
def test_a_probe_that_trips_an_assertion_on_the_device_costs_no_verdict(tmp_path):
    source = "Scale.apply(Entropy.apply(x.sigmoid(), (x > 1).float()), 3.0).mean().backward()\n"
    checks = checks_on_the_card(source, tmp_path)
    assert (checks["Entropy"]["verdict"], checks["Scale"]["verdict"]) == ("pass", "fail")
    assert "device-side assert" in checks["Entropy"]["notes"][0]


@pytest.mark.skipif(sys.platform != "linux", reason="only there is a fork safe")
def test_a_check_that_ends_its_process_costs_no_other_verdict():
    parent = os.getpid()
    only_float32 = lambda x: x.sin() if x.dtype == torch.float32 else os._exit(9)  # noqa: E731
    only_once = lambda x: x.sin() if os.getpid() == parent else os._exit(9)  # noqa: E731
    for forward, verdict in (only_float32, "pass"), (only_once, "inconclusive"):

        class Wrong(torch.autograd.Function):
            forward = staticmethod(lambda _, x: 2 * x)
            backward = staticmethod(lambda _, dy: dy)

        with watch() as report:
            Wrong.apply(custom(forward, lambda _, x, dy: dy * x.cos())(leaf(5))).sum().backward()
        assert [check.verdict for check in report.checks] == ["fail", verdict]


def test_a_function_that_needs_the_scripts_threads_is_checked():
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool, watch() as report:
        sine = custom(lambda x: pool.submit(torch.sin, x.detach()).result(), lambda _, x, dy: dy)
        sine(leaf(5))
    assert report.verdict == "fail"


def short_of_memory(when):
    def backward(_, x, dy):
        if when(dy):
            raise torch.OutOfMemoryError("no room")
        return dy * x.cos()

    return custom(torch.sin, backward)


@pytest.mark.parametrize(
    ("when", "verdict"),
    [
        (lambda dy: not dy.is_contiguous(), "inconclusive"),
        (lambda dy: dy.dtype == torch.float64, "pass"),
    ],
    ids=["a contract", "float64"],
)
def test_running_out_of_memory_is_no_verdict(when, verdict):
    function = short_of_memory(when)
    with watch() as report:
        function(leaf(8, 4)).backward(torch.ones(8, 4))
    assert gradcheck(function, [leaf(8, 4)]).verdict == verdict
    assert report and ("not checked alone" in str(report)) == (verdict == "inconclusive")


def test_nor_is_running_out_of_it_at_once():
    with watch() as report:
        short_of_memory(lambda _: True)(leaf(3))
    assert "out of memory" in report.checks[0].report.reason
    with pytest.raises(MemoryError):
        gradcheck(short_of_memory(lambda _: True), [leaf(3)])


def test_no_room_for_a_copy_does_not_reach_the_script(monkeypatch):
    def numpy(_):
        raise torch.OutOfMemoryError("no room")

    with watch() as report, monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "numpy", numpy)
        custom(torch.sin, lambda _, x, dy: dy * x.cos())(leaf(3)).sum().backward()
    assert report.verdict == "inconclusive" and "no memory for a copy" in str(report)


@pytest.mark.parametrize(("warm_ups", "verdict"), [(3, "pass"), (0, "inconclusive")])
def test_nothing_is_read_during_graph_capture(monkeypatch, warm_ups, verdict):
    sine, reads = custom(torch.sin, lambda _, x, dy: dy * x.cos()), []
    with watch() as report, monkeypatch.context() as patch:
        for _ in range(warm_ups):
            sine(leaf(4)).sum().backward()
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        for name in "numpy", "cpu", "__float__":
            patch.setattr(torch.Tensor, name, reads.append)
        sine(100 * leaf(4)).sum().backward()
    assert not reads and (report.verdict, report.checks[0].calls) == (verdict, warm_ups + 1)
