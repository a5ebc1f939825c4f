"""The stand-in and the harness are worth something only if they catch mistakes."""

import numpy as np
import pytest
from gpu.harness import KernelFault

from paddle_netop.kernels.cuda.launch import THREADS, Kernels

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    "code",
    [
        "x + np.ones(3)",
        "np.ones(3) * x",
        "x + [1, 2, 3]",
        "np.asarray(x)",
        "np.ones(3)[ids]",
        "xp.concatenate([x, np.ones(3)])",
        "xp.where(x > 0, x, np.ones(3))",
        "xp.cumsum([1, 2])",
        "xp.add(x, x, out=x, where=x > 0)",
        "x.max(initial=0)",
        "xp.sum(x, where=x > 0)",
        "xp.take(x, ids, mode='clip')",
        "xp.errstate",
        "x.ctypes",
        "xp.maximum.reduce(x)",
        "xp.subtract.at(x, ids, x)",
        "xp.random.default_rng(0).normal(size=3)",
        "x[...] = np.ones(3)",
        "x[ids] = x",
        "range(ids[0])",
    ],
)
def test_refusals(stand_in, code):
    def scope(xp):
        return {"np": np, "xp": xp, "x": xp.arange(3.0), "ids": xp.asarray([0, 0, 1])}

    exec(code, scope(np))
    with pytest.raises((TypeError, ValueError, AttributeError)):
        exec(code, scope(stand_in.cupy))


@pytest.mark.parametrize(
    ("code", "traffic"),
    [
        ("xp.exp(x).sum() * x[0]", {}),
        ("float(x.sum())", {"download": 1}),
        ("not x.any()", {"download": 1}),
        ("xp.asarray([1])", {"upload": 1}),
        ("x[[0, 1]]", {"upload": 1}),
        ("x[x > 0]", {"wait": 1}),
        ("xp.flatnonzero(x)", {"wait": 1}),
    ],
)
def test_traffic_is_counted(stand_in, code, traffic):
    exec(code, {"xp": stand_in.cupy, "x": stand_in.cupy.arange(3.0)})
    assert stand_in.traffic == traffic


def test_its_arrays_have_nothing_that_cupys_lack(stand_in):
    own = set(dir(stand_in.ndarray)) - {"_card", "_host", "__getattr__", "__slots__", "__weakref__"}
    assert own - set(dir(stand_in.real.ndarray)) == {"__imatmul__"}


def launch(xp, body, *arguments, parameters="Out y"):
    y = xp.zeros(THREADS)
    source = f"KERNEL k({parameters}) {{ Index i = threadIdx.x; {body} }}"
    Kernels(source, xp, y.dtype).launch("k", (1,), y, *arguments)
    return y.get()


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("y[i + 1] = 1;", "writes outside"),
        ("y[0] = i;", "order of the threads"),
        ("__shared__ T s[THREADS]; s[i] = i + 1; y[i] = s[i ^ 64];", "order of the threads"),
        ("if (i < 64) __syncthreads();", "diverge"),
        ("if (i) y[i] = __shfl_xor_sync(~0u, i, 1);", "diverge"),
    ],
)
def test_faulty_kernels(stand_in, body, fault):
    with pytest.raises(KernelFault, match=fault):
        launch(stand_in.cupy, body)


@pytest.mark.parametrize(
    ("declared", "given"), [("T", 1), ("Index", 1.0), ("int", 1), ("float", 1.0), ("In", 1)]
)
def test_an_argument_of_another_type(stand_in, declared, given):
    with pytest.raises(KernelFault, match="argument 1"):
        launch(stand_in.cupy, "", given, parameters=f"Out y, {declared} value")


def test_a_stray_read_shows(stand_in):
    xp = stand_in.cupy
    y = launch(xp, "y[i] = x[i - 1];", xp.ones(THREADS), parameters="Out y, In x")
    assert np.flatnonzero(np.isnan(y)).tolist() == [0]


def test_indices_beyond_32_bits(stand_in):
    body = "Index flat = start + i, last = peel<1000003>(flat); y[i] = flat * 2000000 + last;"
    start = 2**32 - THREADS // 2
    y = launch(stand_in.cupy, body, start, parameters="Out y, Index start")
    rest, last = np.divmod(start + np.arange(THREADS), 1000003)
    np.testing.assert_array_equal(y, rest * 2000000 + last)


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_extremes_at_indices_round_doubles_and_drop_nans(stand_in, name):
    xp = stand_in.cupy
    y = xp.asarray([0.1, 0.5])
    getattr(xp, name).at(y, xp.arange(2), xp.asarray([0.1, np.nan]))
    assert y.tolist() == [float(np.float32(0.1)), 0.5]


def test_integer_fmod_goes_through_doubles(stand_in):
    assert stand_in.cupy.fmod(stand_in.cupy.asarray([2**53 + 1, 3]), 2).tolist() == [0, 1]


def test_work_runs_on_the_current_card(stand_in):
    xp = stand_in.cupy
    with xp.cuda.Device(1):
        x = xp.ones(2)
    with pytest.raises(ValueError, match="not the current device"):
        x + 1
    assert (x.device.id, (xp.asarray(x) + 1).device.id) == (1, 0)
