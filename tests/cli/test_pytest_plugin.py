"""`pytest --paddle-gradcheck`, on suites that know nothing of it."""

import os
import subprocess
import sys

import pytest
from support import ROOT

TORCH_SUITE = """
import pytest, torch
from torch.autograd import gradcheck as renamed, gradgradcheck
from torch.autograd.gradcheck import GradcheckError
from support import custom

def x(dtype=torch.float64):
    return torch.linspace(0.1, 2, 7, dtype=dtype).requires_grad_()

def sine(slip=1, jvp=1):
    return custom(torch.sin, lambda _, x, dy: slip * dy * x.cos(), lambda x, d: jvp * d * x.cos())

def test_tolerances_are_ignored():
    assert renamed(sine(), x(torch.float32), atol=0, rtol=0) is True
    assert renamed(sine(1.0005), (x(),), atol=1, raise_exception=False) is False

def test_arguments_choose_the_modes():
    assert renamed(sine(jvp=1.0005), x())
    with pytest.raises(GradcheckError, match="forward-mode derivative"):
        renamed(sine(jvp=1.0005), x(), check_forward_ad=True)
    assert renamed(sine(2), x(), check_forward_ad=True, check_backward_ad=False)

def test_second_derivatives():
    assert gradgradcheck(torch.sin, [x()], check_fwd_over_rev=True, check_batched_grad=True)
    with pytest.raises(GradcheckError, match="second derivative"):
        gradgradcheck(custom(torch.sin, lambda _, x, dy: dy * x.detach().cos()), [x()])

def test_the_original_raises_its_own_errors():
    with pytest.raises(ValueError, match="at least one input"):
        renamed(torch.sin, x().detach())
    with pytest.raises(ZeroDivisionError):
        renamed(lambda x: 1 / 0, x())

def test_a_function_that_ignores_an_argument():
    a, b = x(), x()
    assert not renamed(lambda _, b: sine(2)(a) + b, (a, b), raise_exception=False)

def test_a_nan_stays_a_failure():
    assert not renamed(lambda x: (x - 1).log(), x(), raise_exception=False)
    assert not renamed(lambda x: (x - 2).square().sqrt(), x(), raise_exception=False)

def test_a_warning():
    assert renamed(lambda x: x.mul_(1.5).sin(), x())
"""
JAX_SUITE = """
import jax, jax.numpy as jnp, numpy as np, pytest

def sine(slope):
    function = jax.custom_jvp(jnp.sin)
    function.defjvps(lambda dx, _, x: dx * slope(x))
    return function

def test_orders():
    from jax.test_util import check_grads

    args = [np.linspace(0.1, 2, 5)]
    assert check_grads(sine(jnp.cos), args, 2, atol=0, rtol=0) is None
    stopped = sine(lambda x: jnp.cos(jax.lax.stop_gradient(x)))
    check_grads(stopped, args, order=1)
    for mode in "fwd", "rev":
        with pytest.raises(AssertionError, match="second derivative"):
            check_grads(stopped, args, order=2, modes=[mode], atol=10)
    with pytest.raises(AssertionError, match="disagrees"):
        check_grads(sine(lambda x: 1.001 * jnp.cos(x)), (0.5,), 1)
"""


def run_pytest(folder, source, *flags):
    (folder / "test_suite.py").write_text(source, encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "-q", *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("flags", [[], ["--paddle-gradcheck"]])
def test_nothing_heavy_is_imported_until_a_checker_is_called(tmp_path, flags):
    heavy = {"numba", "click", "torch", "jax", *([] if flags else ["numpy"])}
    source = f"""
import sys
def test_modules():
    assert "paddle_netop.cli.pytest_plugin" in sys.modules
    assert not {heavy} & set(sys.modules)
"""
    output = run_pytest(tmp_path, source, *flags)
    assert ("0 checks" in output) == bool(flags)


@pytest.mark.frameworks
@pytest.mark.parametrize("flags", [[], ["-n", "2"], ["-p", "torch.nn.functional"]])
def test_a_pytorch_suite(tmp_path, flags):
    output = run_pytest(tmp_path, TORCH_SUITE, "--paddle-gradcheck", *flags)
    assert "13 checks: 5 passed, 3 failed, 5 inconclusive and left to the original" in output
    assert "test_a_warning: inputs unchanged: forward overwrites input 0" in output
    coarsest = output.partition("coarsest passes")[2].splitlines()[1]
    assert float(coarsest.split()[0]) > 0 and "test_suite.py::" in coarsest


@pytest.mark.frameworks
def test_a_call_that_runs_out_of_budget_is_left_to_the_original(tmp_path):
    source = """
import torch
def test_it():
    x = torch.linspace(0, 1, 5, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(torch.sin, x)
"""
    output = run_pytest(tmp_path, source, "--paddle-gradcheck", "--paddle-gradcheck-calls", "9")
    assert "1 inconclusive" in output and "the budget of 9 calls ran out" in output


@pytest.mark.frameworks
def test_a_jax_suite(tmp_path):
    assert "5 checks: 2 passed, 3 failed" in run_pytest(tmp_path, JAX_SUITE, "--paddle-gradcheck")
