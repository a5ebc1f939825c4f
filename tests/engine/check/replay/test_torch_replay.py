"""Formula and rounding, told apart by replaying PyTorch's work in float64."""

import numpy as np
import pytest
from support import custom

from paddle_netop.engine import gradcheck

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")
half_precision_cases = pytest.importorskip("half_precision_cases")
F = torch.nn.functional
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def half(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape).to(dtype)


def sine(spoil=lambda dx: dx):
    def forward(x):
        assert x.dtype != torch.float64
        return x.float().sin().to(x.dtype)

    return custom(forward, lambda _, x, dy: spoil(dy.float() * x.float().cos()).to(x.dtype))


def warnings_of(report):
    return {c.name: c.problem for c in report.contracts if c.is_warning}


@HALVES
def test_a_right_formula_passes_finely_and_its_rounding_is_what_the_type_gives(dtype):
    (row,) = gradcheck(sine(), [half(64, 50, dtype=dtype)]).inputs
    assert row.verdict == "pass" and row.resolution.formula < 1e-5
    # Rounding once is uniform within half a unit in the last place.
    assert 0.1 < row.rounding / torch.finfo(dtype).eps < 0.3


@HALVES
def test_a_mistake_far_below_the_types_rounding_fails(dtype):
    report = gradcheck(sine(lambda dx: dx * 1.0001), [half(64, 50, dtype=dtype)])
    assert "the formula is at fault" in report.cause and "1.0001 times" in report.cause


@pytest.mark.parametrize("factor", [0, -1, 2, 1])
def test_a_gradient_that_saturated_attention_hides_from_its_own_type(factor):
    def backward(_, q, k, v, dy):
        q, k, v, dy = (x.float() for x in (q, k, v, dy))
        p = (q @ k.mT).softmax(-1)
        ds = p * (dy @ v.mT - (dy * (p @ v)).sum(-1, keepdim=True))
        return [dx.bfloat16() for dx in (factor * ds @ k, ds.mT @ q, p.mT @ dy)]

    def forward(q, k, v):
        return ((q.float() @ k.float().mT).softmax(-1) @ v.float()).bfloat16()

    function = custom(forward, lambda *given: tuple(backward(*given)))
    report = gradcheck(function, [3 * half(32, 16), 3 * half(32, 16), half(32, 16)])
    assert [row.verdict for row in report.inputs] == [
        "pass" if factor == 1 else "fail",
        *["pass"] * 2,
    ]


@pytest.mark.parametrize(
    ("region", "where"),
    [
        (np.s_[64:], "only in rows 64:70 (the last 6 of 70)"),
        (np.s_[:, 3], "only in column 3"),
        (np.s_[:, 1::2], "only in columns 1:40:2"),
        (np.s_[8:10, 32:], "only in rows 8:10 and columns 32:40 (the last 8 of 40)"),
        (np.s_[5, 7], "only this element"),
    ],
)
def test_a_failure_names_its_region(region, where):
    factors = torch.ones(70, 40)
    factors[region] = 1.05
    (row,) = gradcheck(sine(lambda dx: dx * factors), [half(70, 40) / 4]).inputs
    assert row.diagnosis.where == where and factors[row.witness.index] > 1


@pytest.mark.parametrize(
    ("spoil", "mistake"),
    [
        (lambda dx: 0 * dx, "the gradient is left at zero"),
        (lambda dx: -dx, "the sign is flipped"),
        (lambda dx: dx.T, "the gradient is transposed"),
        (lambda dx: dx + dx.mean(), None),
        (lambda dx: dx * torch.linspace(1.04, 1.06, 16), None),
    ],
)
def test_a_likely_mistake_accounts_for_the_error(spoil, mistake):
    assert gradcheck(sine(spoil), [half(16, 16)]).inputs[0].diagnosis.mistake == mistake


def with_bias(total):
    return custom(torch.add, lambda _, x, b, dy: (dy, total(dy)))


def row_by_row(dy):
    total = torch.zeros_like(dy[0])
    for row in dy:
        total += row
    return total


def test_a_narrow_accumulator_is_a_warning_that_names_its_line():
    report = gradcheck(with_bias(row_by_row), [half(300, 16), half(16)], wrt=1)
    line = row_by_row.__code__.co_firstlineno + 3
    assert report and "add in bfloat16 at " in warnings_of(report)["rounding"]
    assert f"test_torch_replay.py:{line} " in warnings_of(report)["rounding"]
    assert not warnings_of(gradcheck(with_bias(lambda dy: dy.sum(0)), [half(300, 16), half(16)]))


def test_rounding_of_over_a_tenth_is_no_pass():
    report = gradcheck(with_bias(row_by_row), [half(3000, 2), half(2)], wrt=1, contracts=False)
    assert not report and "rounding is at fault" in report.reason


def test_a_gradient_that_overflows_its_type_is_no_pass():
    overflowing = custom(lambda x: x * x, lambda _, x, dy: dy * (x * 30000) / 15000)
    assert not gradcheck(overflowing, [half(200, dtype=torch.float16)], contracts=False)


def tf32(x):
    return (x.contiguous().view(torch.int32) & -0x2000).view(torch.float32)


@pytest.mark.parametrize("reference", [None, torch.matmul])
@pytest.mark.parametrize("slip", [1, 1.0005])
def test_tf32_is_no_failure_and_hides_none(reference, slip):
    def backward(_, x, w, dy):
        return slip * (tf32(dy) @ tf32(w).T), x.T @ dy

    product = custom(lambda x, w: tf32(x) @ tf32(w), backward)
    report = gradcheck(product, [torch.randn(16, 64), torch.randn(64, 8)], reference=reference)
    assert report.verdict == ("pass" if slip == 1 else "fail") and not warnings_of(report)


def through_numpy(x):
    assert x.dtype == torch.float32
    return torch.from_numpy(np.sin(x.detach().numpy()))


def by_pointer(x):
    assert x.dtype == torch.float32
    np.sin(x.detach().numpy(), out=(y := torch.zeros_like(x)).numpy())
    return y


@pytest.mark.parametrize("forward", [through_numpy, by_pointer])
@pytest.mark.parametrize("slip", [1, 1.05])
def test_native_code_gets_finite_differences_in_its_own_type(forward, slip):
    seen = set()

    def noting(x):
        seen.add(x.dtype)
        return forward(x)

    report = gradcheck(custom(noting, lambda _, x, dy: slip * dy * x.cos()), [torch.randn(30)])
    assert report.verdict == ("pass" if slip == 1 else "fail") and seen == {torch.float32}
    assert "by finite differences in float32 alone" in str(report)


def test_a_value_that_leaves_as_a_number_is_not_taken_for_a_constant():
    centred = custom(lambda x: x - x.mean().item(), lambda _, x, dy: dy - dy.mean())
    forgetful = custom(lambda x: x - x.mean().item(), lambda _, x, dy: dy)
    assert gradcheck(centred, [torch.randn(20)])
    assert gradcheck(forgetful, [torch.randn(20)]).verdict == "fail"
    assert not gradcheck(forgetful, [half(8)])


def test_a_statistic_that_is_kept_out_of_reach_is_no_such_value():
    hidden = [torch.nn.BatchNorm1d(4).bfloat16().requires_grad_(False)]
    (row,) = gradcheck(lambda x: hidden[0](x), [half(9, 4)]).inputs
    assert row.resolution.formula < 1e-5


def test_one_that_is_only_looked_at_costs_nothing():
    def forward(x):
        assert x.abs().max().item() < 100
        return x.sin()

    (row,) = gradcheck(custom(forward, lambda _, x, dy: dy * x.cos()), [half(20)]).inputs
    assert row.resolution.formula < 1e-5


def test_constants_that_were_rounded_apart_are_no_mistake():
    def backward(_, x, dy):
        return dy * x * x * x.new_tensor(3 * 0.044715)

    assert gradcheck(custom(lambda x: x.new_tensor(0.044715) * x**3, backward), [half(99)])


def scribbled(x):
    y = x.clone()
    y[1:] += y[:-1].sin()
    y.T[0].mul_(y[:, 1].data)
    torch.cumsum(y * y, 0, out=(z := torch.empty(0, dtype=x.dtype)))
    return z[::2].expand(2, -1, -1)


def test_views_and_writes_in_place():
    def plain(x):
        y = torch.cat([x[:1], x[1:] + x[:-1].sin()])
        y = torch.cat([y[:, :1] * y[:, 1:2], y[:, 1:]], 1)
        return (y * y).cumsum(0)[::2].expand(2, -1, -1)

    def backward(_, x, dy):
        with torch.enable_grad():
            return torch.autograd.grad(plain(wide := x.float().requires_grad_()), wide, dy.float())

    report = gradcheck(custom(lambda x: scribbled(x).clone(), backward), [half(6, 4)])
    assert report and report.inputs[0].resolution.formula < 1e-5


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.TransformerEncoderLayer(16, 2, 32, 0.2, "gelu"),
        lambda: torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.MaxPool1d(2)),
        lambda: torch.nn.Sequential(torch.nn.Conv1d(4, 6, 3), torch.nn.GroupNorm(2, 6)),
    ],
    ids=["dropout and attention", "statistics and ties", "convolution"],
)
def test_modules_in_bfloat16(make):
    report = gradcheck(make().bfloat16(), [half(5, 4, 16)], contracts=False)
    assert report and max(x.resolution.formula for x in report.inputs if x.resolution) < 1e-5


def test_an_index_that_backward_has_rounded_is_no_pass():
    def backward(_, x, dy):
        return (torch.arange(1000).bfloat16() == x.argmax(1, keepdim=True).bfloat16()) * dy[:, None]

    assert not gradcheck(
        custom(lambda x: x.amax(1), backward), [torch.randn(8, 1000).argsort().bfloat16()]
    )


def test_rounded_constants_excuse_no_more_than_their_rounding():
    scaled = custom(lambda x: x * x.new_tensor(0.3), lambda _, x, dy: dy * x.new_tensor(0.306))
    assert gradcheck(scaled, [half(50)]).verdict == "fail"


def test_a_loss_gets_a_dy_of_either_sign_and_its_misuse_is_named():
    assert not gradcheck(custom(torch.sum, lambda _, x, dy: dy.abs().expand_as(x)), [half(9)])
    ignoring = custom(lambda x: (x * x).sum(), lambda _, x, dy: 2 * x)
    assert "dy is ignored" in gradcheck(ignoring, [half(9)]).cause


def test_a_gradient_that_is_truly_zero_breaks_no_contract():
    assert gradcheck(
        lambda x, b: F.batch_norm(x + b, None, None, training=True), [half(16, 8), half(8)]
    )


def test_a_small_gradient_is_held_to_the_contracts_too():
    spending = custom(lambda x: x * x / 4096, lambda _, x, dy: x.data.mul_(dy / 2048).clone())
    assert gradcheck(spending, [half(50)]).cause.startswith("repeated backward")


def test_a_subgradient_at_a_kink_is_no_mistake():
    at_zero = custom(lambda x: torch.where(x > 0, x, 0), lambda _, x, dy: dy * (x >= 0))
    assert gradcheck(at_zero, [half(40) * (torch.arange(40) % 2)])


def test_a_custom_op_is_seen_into():
    @torch.library.custom_op("replayed::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_autograd(
        lambda ctx, dy: 3.001 * dy * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    assert "the formula is at fault" in gradcheck(cube, [half(20)]).cause


def test_an_explicit_backward_is_replayed():
    assert gradcheck(torch.exp, [half(20)], lambda x, dy: dy * x.exp())
    assert gradcheck(torch.exp, [half(20)], lambda x, dy: dy * x.exp() * 1.001).verdict == "fail"


@pytest.mark.parametrize("case", list(half_precision_cases.cases()), ids=lambda case: case[0])
def test_fused_functions_in_half_precision(case):
    _, is_right, function, inputs = case
    report = gradcheck(function, inputs)
    assert report.verdict == ("pass" if is_right else "fail")
    assert not is_right or max(x.resolution.norm for x in report.inputs if x.resolution) < 0.03
