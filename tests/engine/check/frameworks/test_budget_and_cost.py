"""The budget and the trace in each mode, and what keeps a dear function's check cheap."""

import numpy as np
import pytest

from paddle_netop.engine import gradcheck
from paddle_netop.engine.check.options import Options
from paddle_netop.engine.check.verdict import conclude

pytestmark = pytest.mark.frameworks


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mode", ["reverse", "forward", "second"])
def test_no_mode_passes_on_a_spent_budget(torch, mode, dtype):
    x = torch.linspace(-1, 1, 40, dtype=getattr(torch, dtype))
    report = gradcheck(torch.tanh, [x], modes=mode, max_calls=12)
    assert report.verdict == "inconclusive"
    assert "the budget of 12 calls ran out" in report.reason


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("options", [{"modes": "all"}, {"reference": lambda x: x.tanh()}])
def test_each_row_follows_from_its_log(torch, options, dtype):
    x = torch.linspace(-1, 1, 40, dtype=getattr(torch, dtype))
    for row in gradcheck(torch.tanh, [x], trace=True, **options).inputs:
        assert conclude(row.log, Options()) == (row.verdict, row.reason, row.resolution)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_an_eager_loop_in_jax_is_not_compiled_for_each_probe(factor, verdict):
    jax, traces = pytest.importorskip("jax"), []

    @jax.custom_vjp
    def root(a):
        traces.append(a)
        return jax.lax.fori_loop(0, 12, lambda _, x: (x + a / x) / 2, a)

    root.defvjp(lambda a: (x := root(a), x), lambda x, dy: (factor * dy / (2 * x),))
    report = gradcheck(root, [jax.numpy.array(np.float32([2, 3, 5]))], contracts=False)
    assert report.verdict == verdict
    assert len(traces) <= 25
