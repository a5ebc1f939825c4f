"""Compiled code stays compiled, and is checked against its uncompiled self."""

import pytest

from paddle_netop.engine import watch
from paddle_netop.engine.check.frameworks.versions import guards_ignore_modes

torch = pytest.importorskip("torch")
import step_cases as cases  # noqa: E402
from torch import nn  # noqa: E402

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def trained(model, steps=2, **options):
    with watch() as report:
        cases.train(torch.compile(model, **options), steps=steps)
    return report


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("slope", [1, 1.001])
def test_a_function_inside_is_differentiated_and_blamed(backend, slope):
    sine = cases.sine(slope).__self__
    first = cases.Layer(sine.apply if torch.__version__ >= (2, 13) else lambda x: sine.apply(x))
    last = cases.Layer(lambda x: cases.Spike.apply(x))
    model = cases.mlp(first, nn.BatchNorm1d(8), nn.Dropout(), last)
    report = trained(model, backend=backend, fullgraph=True)
    verdicts = {check.type: check.verdict for check in report.checks}
    assert verdicts == {"Sine": "pass" if slope == 1 else "fail", "Spike": "skipped"}, str(report)
    assert report.verdict == verdicts["Sine"]
    assert model[2].num_batches_tracked == 2


def test_inductor_draws_its_own_dropout_and_passes():
    model = cases.mlp(nn.LayerNorm(8), nn.Dropout(0.3), nn.GELU(), nn.Dropout(0.2))
    report = trained(model, steps=6, fullgraph=True)
    assert report and len(report.steps) == 4, str(report)


def test_a_graph_break_and_a_stop_gradient_are_followed():
    def layer(x):
        y = x.tanh() * x.detach()
        torch._dynamo.graph_break()
        return y.mT.sin().mT

    assert trained(cases.mlp(cases.Layer(layer)), backend="aot_eager")


@pytest.mark.parametrize("wrong", ["output", "gradient"])
def test_a_fault_of_the_compiler_fails(wrong):
    from torch._dynamo.backends.common import aot_autograd

    def miscompile(graph, _):
        for node in graph.graph.nodes:
            if node.target is torch.ops.aten.cos.default:
                node.target = torch.ops.aten.cosh.default
        graph.recompile()
        return graph

    function = torch.cos if wrong == "output" else torch.sin
    report = trained(cases.mlp(cases.Layer(function)), backend=aot_autograd(fw_compiler=miscompile))
    assert report.verdict == "fail" and f"the compiled {wrong} is" in str(report), str(report)


def test_it_is_compiled_once_whether_a_step_is_recorded_or_not():
    graphs = []
    report = trained(cases.mlp(), steps=8, backend=lambda graph, _: graphs.append(graph) or graph)
    assert report and len(graphs) == (1 if guards_ignore_modes(torch) else 2)
