"""PyTorch functions and modules, as their authors write them."""

import copy

import gradient_cases
import numpy as np
import pytest
from support import custom

from paddle_netop.engine import InputError, gradcheck
from paddle_netop.kernels.errors import UserCodeError

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def tanh(factor=1.0):
    return custom(torch.tanh, lambda ctx, x, dy: factor * dy * (1 - x.tanh() ** 2))


def names(report):
    return [entry.name for entry in report.inputs]


def broken(report):
    return [contract.name for contract in report.contracts if contract.problem]


def test_a_right_and_a_wrong_function_in_float32():
    x = torch.randn(200, 300)
    right, wrong = gradcheck(tanh(), [x]), gradcheck(tanh(1.01), [x])
    assert (right.verdict, wrong.verdict) == ("pass", "fail")
    assert right.inputs[0].dtype == wrong.inputs[0].dtype == "float32"
    assert wrong.witness.analytic == pytest.approx(1.01 * wrong.witness.numeric, rel=3e-3)


@pytest.mark.parametrize("build", gradient_cases.BUILDERS, ids=lambda build: build.__name__)
def test_the_known_cases_keep_their_verdicts(build):
    def bridged(function):
        def on_tensors(*tensors):
            results = function(*(tensor.detach().numpy().copy() for tensor in tensors))
            if isinstance(results, tuple):
                return tuple(None if r is None else torch.tensor(np.array(r)) for r in results)
            return torch.tensor(np.array(results))

        return on_tensors

    for case in gradient_cases.load(0, [build]):
        function = custom(bridged(case.forward), lambda ctx, *a, c=case: bridged(c.backward)(*a))
        report = gradcheck(function, [torch.tensor(x) for x in case.inputs])
        assert report.verdict == ("pass" if case.correct else "fail"), f"{case.name}\n{report}"


# Modules and state


def test_a_transformer_layer_passes_in_float32_with_dropout():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
    x, padding = torch.randn(3, 10, 32), torch.arange(10) >= torch.tensor([[10], [7], [4]])
    report = gradcheck(layer, [x], kwargs={"src_key_padding_mask": padding}, widen=False)
    assert report, str(report)
    assert names(report) == ["input 0", *dict(layer.named_parameters())]
    assert {entry.dtype for entry in report.inputs} == {"float32"}


def test_batch_norm_passes_in_training_and_everything_is_as_it_was():
    model = nn.Sequential(nn.BatchNorm2d(4), nn.Dropout(0.3))
    model[0].bias.requires_grad_(False)
    x = torch.randn(8, 4, 5, 5, requires_grad=True)
    model(x).square().sum().backward()

    def everything():
        tensors = [x, *model.parameters(), *model.buffers()]
        facts = [(id(t), t.data_ptr(), t.dtype, t.requires_grad, t.tolist()) for t in tensors]
        gradients = [t.grad is not None and t.grad.tolist() for t in tensors]
        return facts, gradients, torch.get_rng_state().tolist(), torch.is_grad_enabled()

    with torch.no_grad():
        before = everything()
        report = gradcheck(model, [x])
        assert everything() == before
    assert report, str(report)
    assert names(report) == ["input 0", "0.weight"]


class Counting(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation, self.steps = nn.Linear(6, 5), activation, 0
        self.register_buffer("level", torch.ones(()))

    def forward(self, x):
        self.steps += 1
        self.level = self.level + 1
        return self.linear(x) * self.steps * self.level + self.activation(self.linear.bias)


def test_a_wrong_parameter_gradient_is_named_and_assigned_state_is_undone():
    model = Counting(tanh(1.1))
    report = gradcheck(model, [torch.randn(4, 6)])
    assert [entry.verdict for entry in report.inputs] == ["pass", "pass", "fail"]
    assert report.reason.startswith("linear.bias") and report.witness.input == 2
    assert (model.steps, model.level.item()) == (0, 1)


def test_a_module_that_a_lambda_names_is_checked_and_restored():
    norm = nn.BatchNorm1d(6)
    report = gradcheck(lambda x: norm(x).tanh(), [torch.randn(16, 6)])
    assert report and names(report) == ["input 0", "norm.weight", "norm.bias"]
    assert not norm.running_mean.any() and norm.num_batches_tracked == 0


def test_a_module_is_restored_when_forward_raises():
    model = Counting(lambda bias: 1 / 0)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(Exception, match="forward raised ZeroDivisionError"):
        gradcheck(model, [torch.randn(4, 6)], wrt=0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.steps == 0 and model.linear.weight.requires_grad


def test_a_module_is_found_as_an_argument_a_method_or_through_its_parameters():
    model, x = Counting(tanh(1.1)), torch.randn(4, 6)
    as_argument = gradcheck(lambda m, x: m(x).sum(), [model, x], wrt="input 0.linear")
    assert names(as_argument) == ["input 0.linear.weight", "input 0.linear.bias"]
    assert as_argument.verdict == "fail"
    assert gradcheck(model.forward, [x], wrt="linear.weight")
    closure = gradcheck(lambda *_: model.linear(x), model.parameters())
    assert closure and all(entry.resolution for entry in closure.inputs)


@pytest.mark.parametrize("kind", ["lstm", "tied", "checkpointed", "sparse", "spectral"])
def test_modules_that_reach_their_weights_in_other_ways(kind):
    from torch.utils.checkpoint import checkpoint

    model, x = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)), torch.randn(5, 6)
    if kind == "lstm":
        model = nn.LSTM(6, 4)
    elif kind == "tied":
        model[2].weight = model[0].weight
    elif kind == "checkpointed":
        model.forward = lambda x, run=model.forward: checkpoint(run, x, use_reentrant=False)
    elif kind == "sparse":
        model, x = nn.Embedding(9, 4, sparse=True), torch.tensor([1, 7, 1])
    else:
        nn.utils.parametrizations.spectral_norm(model[0])
        model.eval()
    report = gradcheck(model, [x])
    assert report and all(entry.resolution for entry in report.inputs), str(report)


def test_a_generator_among_the_arguments_is_restored():
    generator = torch.Generator().manual_seed(1)
    before = generator.get_state()
    assert gradcheck(lambda x, g: x * torch.rand(9, generator=g), [torch.randn(9), generator])
    assert torch.equal(generator.get_state(), before)


# Signatures


def test_a_real_signature():
    def forward(q, k, options, *, mask, bias):
        assert q is k
        scores = (q @ k.T * options["scale"] + bias).masked_fill(mask, -torch.inf)
        top = (scores.softmax(-1) @ options["values"][0]).topk(2)
        return {"top": top, "peak": scores.max().detach()}, None

    x, options = torch.randn(6, 4), {"scale": 0.5, "values": (torch.randn(6, 5),)}
    kwargs = {"mask": torch.ones(6, 6).triu(1).bool(), "bias": torch.randn(6)}
    report = gradcheck(forward, [x, x, options], kwargs=kwargs)
    assert report, str(report)
    assert names(report) == ["input 0", "input 2['values'][0]", "bias"]
    assert report.unchecked[:2] == (
        "output 0['top'][1] (not differentiable)",
        "output 0['peak'] (not differentiable)",
    )


def test_requires_grad_chooses_the_inputs():
    a, b = torch.randn(5, requires_grad=True), torch.randn(5)
    product = custom(torch.mul, lambda ctx, a, b, dy: (dy * b, None))
    report = gradcheck(product, [a, b])
    assert report and "input 1" in report.unchecked
    missing = gradcheck(product, [a, b], wrt=1)
    assert missing.verdict == "fail" and "its gradient is None" in str(missing)


def test_none_is_right_for_an_unused_input_but_proves_nothing_alone():
    a, b = torch.randn(5), torch.randn(5)
    assert gradcheck(lambda a, b: a.sin(), [a, b])
    assert gradcheck(lambda _: b.sin(), [a]).verdict == "inconclusive"
    assert gradcheck(lambda a: a.detach().sin(), [a]).verdict == "fail"


def test_a_function_that_works_in_place():
    x = torch.randn(7, 5)
    before = x.clone()
    assert gradcheck(torch.relu_, x)
    assert torch.equal(x, before)


def test_an_explicit_backward_gets_tensors():
    x = torch.randn(20, 30)
    assert gradcheck(torch.sin, [x], lambda x, dy: dy * x.cos())
    assert not gradcheck(torch.sin, [x], lambda x, dy: dy * x.cos() * 1.01)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: nn.UninitializedParameter(), "input 0: it is lazy"),
        (lambda x: x.to_sparse(), "input 0: only dense tensors"),
        (lambda x: x.to(torch.float8_e5m2), "input 0 is float8_e5m2"),
    ],
)
def test_other_tensors_are_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        gradcheck(torch.abs, [make(torch.ones(3))])


# Types


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_kernel_that_takes_one_type_is_checked_in_it(dtype):
    def forward(x):
        assert x.dtype == getattr(torch, dtype)
        return x.tanh()

    def kernel(factor):
        return custom(forward, lambda ctx, x, dy: factor * dy * (1 - x.float().tanh() ** 2))

    x = torch.randn(64, 64).to(getattr(torch, dtype))
    report = gradcheck(kernel(1), [x])
    assert report and report.inputs[0].dtype == dtype, str(report)
    assert gradcheck(kernel(1.2), [x]).verdict == "fail"


@pytest.mark.parametrize(("wrong_in", "verdict"), [("float32", "fail"), ("float64", "pass")])
@pytest.mark.parametrize("part", ["forward", "backward"])
def test_the_given_type_decides_when_float64_runs_other_code(part, wrong_in, verdict):
    def factor(x, where):
        return 1.02 if (part, f"torch.{wrong_in}") == (where, str(x.dtype)) else 1

    kernel = custom(
        lambda x: x.sin() * factor(x, "forward"),
        lambda ctx, x, dy: dy * x.cos() * factor(x, "backward"),
    )
    report = gradcheck(kernel, [torch.randn(30, 30)])
    assert (report.verdict, report.inputs[0].dtype) == (verdict, "float32")


def test_autocast_is_checked_in_the_type_that_comes_out():
    with torch.autocast("cpu", torch.bfloat16):
        report = gradcheck(nn.Linear(32, 32), [torch.randn(64, 32)])
    assert report, str(report)
    assert {entry.dtype for entry in report.inputs} == {"bfloat16"}


# reference=


def plain_rms_norm(x, w):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w


def rms_norm(mean_term=1.0, factor=1.0):
    def backward(ctx, *tensors):
        x, w, dy = (tensor.float() for tensor in tensors)
        r = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        dx = r * (dy * w - mean_term * x * r * (dy * w * x * r).mean(-1, keepdim=True))
        return (factor * dx).bfloat16(), (dy * x * r).sum(0).bfloat16()

    return custom(lambda x, w: plain_rms_norm(x.float(), w.float()).bfloat16(), backward)


@pytest.mark.parametrize("shape", [(4, 16), (64, 512), (16, 4096)])
def test_rms_norm_in_bfloat16(shape):
    inputs = torch.randn(shape).bfloat16(), torch.randn(shape[1]).bfloat16()
    right, no_mean, high = (
        gradcheck(kernel, inputs, reference=plain_rms_norm)
        for kernel in (rms_norm(), rms_norm(mean_term=0), rms_norm(factor=1.05))
    )
    assert right and right.inputs[0].dtype == "bfloat16", str(right)
    assert [entry.verdict for entry in no_mean.inputs] == ["fail", "pass"]
    assert [entry.verdict for entry in high.inputs] == ["fail", "pass"]
    assert "1.05 times" in str(high)


def test_a_module_as_the_reference_gets_the_same_weights():
    class Fused(nn.RMSNorm):
        def forward(self, x):
            return rms_norm(factor=self.eps * 1e6)(x, self.weight)

    x, reference = torch.randn(32, 64).bfloat16(), nn.RMSNorm(64, 1e-6)
    right, wrong = (Fused(64, eps, dtype=torch.bfloat16) for eps in (1e-6, 1.1e-6))
    nn.init.normal_(right.weight)
    assert gradcheck(right, [x], reference=reference)
    assert gradcheck(wrong, [x], reference=reference).verdict == "fail"
    assert torch.equal(reference.weight, torch.ones(64))
    with pytest.raises(InputError, match=r"only one of forward and reference has .* 'bias'"):
        gradcheck(right, [x], reference=nn.LayerNorm(64))
    with pytest.raises(InputError, match="the reference does not use weight"):
        gradcheck(right, [x], reference=lambda x: plain_rms_norm(x, 1))


def test_a_straight_through_estimator():
    rounding, x = custom(torch.round, lambda ctx, x, dy: dy), torch.randn(50, 20)
    assert not gradcheck(rounding, [x])
    assert gradcheck(rounding, [x], reference=lambda x: x + (x.round() - x).detach())


# Contracts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_that_assumes_a_contiguous_dy(dtype):
    def backward(ctx, x, dy):
        return dy.as_strided(x.shape, x.stride()) * x.cos()

    report = gradcheck(custom(torch.sin, backward), [torch.randn(40, 50).to(dtype)])
    assert broken(report) == ["dy layout", "input layout"] and "a strided dy" in report.reason


def test_a_kernel_that_fails_only_on_a_broadcast_dy():
    def backward(ctx, x, dy):
        return dy * x.cos() * (0 not in dy.stride())

    assert "a broadcast dy" in gradcheck(custom(torch.sin, backward), [torch.randn(4, 5)]).reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_overwriting_dy_must_be_declared(dtype):
    kernel = custom(torch.sin, lambda ctx, x, dy: dy.mul_(x.cos()))
    x = torch.randn(40, 50).to(dtype)
    assert broken(gradcheck(kernel, [x])) == ["dy unchanged"]
    assert gradcheck(kernel, [x], overwrites_dy=True)


def test_a_backward_that_reads_the_wrong_needs_input_grad():
    def backward(ctx, a, b, dy):
        return dy * b, dy * a if ctx.needs_input_grad[0] else None

    report = gradcheck(custom(torch.mul, backward), [torch.randn(5), torch.randn(5)])
    assert broken(report) == ["wanted subsets"]
    assert "asking only for the gradient of input 1" in report.reason


@pytest.mark.parametrize("hidden", [False, True])
def test_a_backward_that_overwrites_what_was_saved(hidden):
    kernel = custom(torch.sin, lambda ctx, x, dy: dy * (x.data if hidden else x).cos_())
    assert broken(gradcheck(kernel, [torch.randn(9)])) == ["repeated backward"]


def test_a_sweep():
    def backward(ctx, x, dy):
        return dy * x.cos() * (torch.arange(x.shape[1]) < 32)

    report = gradcheck(custom(torch.sin, backward), lambda m, n: [torch.randn(m, n)], sweep=20)
    assert (report.verdict, report.sweep[-1].sizes) == ("fail", {"m": 1, "n": 33})


def test_one_tensor_as_several_outputs_gets_the_sum_of_their_dys():
    report = gradcheck(lambda x: (*[x.sin()] * 2, x, x), [torch.randn(5)])
    assert report, str(report)


@pytest.mark.parametrize("layer", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers(layer):
    report = gradcheck(getattr(torch.nn, layer)(3, 4, 2, dropout=0.3), [torch.randn(5, 2, 3)])
    assert report, str(report)


@pytest.mark.parametrize("layer", ["Embedding", "EmbeddingBag"])
def test_a_sparse_gradient_adds_its_repeated_rows(layer):
    report = gradcheck(getattr(torch.nn, layer)(7, 3, sparse=True), [torch.tensor([[4, 1, 1]])])
    assert report, str(report)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_normalisation_of_a_single_value_is_flat(dtype):
    def norm(x, weight, bias):
        return torch.nn.functional.layer_norm(x, [1], weight, bias)

    for seed in range(5):
        torch.manual_seed(seed)
        x, weight, bias = torch.randn(3, 1, dtype=getattr(torch, dtype))
        assert gradcheck(norm, [x, 4 + weight, bias], seed=seed)


def test_a_reentrant_checkpoint_of_a_module_that_has_gradients():
    from torch.utils.checkpoint import checkpoint

    layer, x = torch.nn.Linear(4, 4), torch.randn(3, 4)
    layer(x).sum().backward()
    before = layer.weight.grad.clone()
    assert gradcheck(lambda x: checkpoint(layer, x, use_reentrant=True), [x])
    assert layer.weight.grad.equal(before)


def test_no_name_makes_a_function_a_checkpoint():
    class CheckpointedSum(torch.autograd.Function):
        forward = staticmethod(lambda _, a, b: a + b)
        backward = staticmethod(lambda ctx, dy: (dy, dy * ctx.needs_input_grad[0]))

    assert "wanted subsets" in gradcheck(CheckpointedSum.apply, list(torch.randn(2, 3))).cause


def test_a_checked_tensor_can_still_be_freed():
    assert gradcheck(torch.sin, [x := torch.randn(4)])
    assert x.untyped_storage().resize_(0).nbytes() == 0


def test_no_wording_makes_a_rule_that_crashes_a_missing_one():
    def jvp(x, dx):
        raise RuntimeError("this is not supported under vmap")

    with pytest.raises(UserCodeError, match="not supported"):
        gradcheck(custom(torch.neg, lambda _, x, dy: -dy, jvp), [torch.randn(3)], modes="all")
