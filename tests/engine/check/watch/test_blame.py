"""A whole model that fails names the function at fault."""

import pytest

from paddle_netop.engine import gradcheck

pytestmark = pytest.mark.frameworks
torch, jax = map(pytest.importorskip, ["torch", "jax"])
nn, jnp = torch.nn, jax.numpy


def transformer(fault):
    class SwiGLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            return gate * gate.sigmoid() * up

        @staticmethod
        def backward(ctx, dy):
            gate, up = ctx.saved_tensors
            s = gate.sigmoid()
            return dy * up * (s + (fault != "SwiGLU") * gate * s * (1 - s)), dy * gate * s

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            return dy * weight, (dy * x).sum((0, 1)) * (1.01 if fault == "Scale" else 1)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48)
            self.up, self.down = nn.Linear(16, 64), nn.Linear(32, 16)
            self.weight = nn.Parameter(torch.ones(16))

        def forward(self, x):
            x = x + nn.functional.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1))
            return x + self.down(SwiGLU.apply(*self.up(Scale.apply(x, self.weight)).chunk(2, -1)))

    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(20, 16), Block(), Block(), Block(), nn.Linear(16, 20))


@pytest.mark.parametrize(("fault", "innocent"), [("SwiGLU", "Scale"), ("Scale", "SwiGLU")])
def test_a_failing_model_names_the_function_in_few_runs_and_lines(fault, innocent):
    model, runs = transformer(fault), []
    model.register_forward_hook(lambda *_: runs.append(1))
    report = gradcheck(model, [torch.randint(20, (2, 8))])
    lines = str(report).splitlines()
    print(len(runs), report)
    assert report.verdict == "fail" and report.witness
    assert lines[0].startswith(f"gradient check: fail: {fault} (") and innocent not in str(report)
    assert len(lines) <= 40 and len(runs) <= 1000


def test_a_right_model_is_checked_input_by_input():
    model = transformer(None)
    report = gradcheck(model, [torch.randint(20, (2, 8))], wrt=["0", "1.up"])
    assert report and len(report.inputs) == 3 and not report.culprits


def test_a_part_that_is_right_only_in_its_place_fails_no_model():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x.clone()

        backward = staticmethod(lambda ctx, dy: (dy * ctx.factor, None))

    layer = nn.Linear(3, 3)
    assert gradcheck(lambda x: Twice.apply(Twice.apply(layer(x), 2), 0.5), [torch.randn(2, 3)])


def test_a_kernel_with_several_inputs_gets_a_verdict_on_each():
    class Total(torch.autograd.Function):
        forward = staticmethod(lambda _, *terms: sum(terms))
        backward = staticmethod(lambda _, dy: (dy, dy, 2 * dy, dy, dy))

    report = gradcheck(Total.apply, list(torch.randn(5, 3)))
    assert [row.verdict for row in report.inputs] == ["pass", "pass", "fail", "pass", "pass"]


def test_a_long_failing_report_prints_only_its_first_failures():
    layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(6)))
    report = gradcheck(lambda x: (y := layers(x)) + y.detach(), [torch.randn(2)])
    assert len(report.inputs) == 13 and "of all inputs: 13 fail" in str(report)
    assert len(str(report).splitlines()) <= 40


def test_a_jax_function_under_jit():
    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (x * x, x), lambda x, dy: (dy * x,))
    report = gradcheck(jax.jit(lambda x: jnp.tanh(square(x))), [jnp.linspace(0.1, 1, 5)])
    assert report.cause.startswith("square (")
