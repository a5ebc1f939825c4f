"""`watch()`: which calls it sees, and that it leaves no trace."""

import linecache
import random
from functools import partial

import numpy as np
import pytest
from support import custom

from paddle_netop.engine import watch
from paddle_netop.engine.check.watch.traits import MOST_VALUES

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")


class Sine(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, slip=1.0, tag=None):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.slip = inputs[1]

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0].cos() * ctx.slip, None, None


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        ctx.x.grad = None
        with torch.enable_grad():
            ctx.function(ctx.x).backward(dy)
        return None, ctx.x.grad


sine = Sine.apply  # bound before any watch


def leaf(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).requires_grad_()


def verdicts(report):
    return {check.type: check.verdict for check in report.checks}


def test_the_report_is_true_only_on_a_pass():
    with watch() as right:
        sine(leaf(5))
    with watch() as wrong:
        sine(leaf(5))
        sine(leaf(5), 1.01)
    with watch() as nothing, torch.no_grad():
        sine(leaf(5), 2.0)
    assert (bool(right), bool(wrong), bool(nothing)) == (True, False, False)
    assert "Sine (" in str(wrong) and "2 calls: fail: " in str(wrong)
    assert nothing.verdict == "inconclusive" and "nothing was checked" in str(nothing)
    assert "__getattribute__" not in vars(torch.autograd.function.FunctionMeta)


def test_an_exception_leaves_the_block_with_the_report_filled():
    with pytest.raises(ZeroDivisionError), watch() as report:
        sine(leaf(5), 2.0).shape[0] / 0
    assert verdicts(report) == {"Sine": "fail"}


def test_steps_end_the_block():
    with watch(steps=3) as report:
        while True:
            Recomputed.apply(torch.sin, leaf(5)).sum().backward()
    assert [check.calls for check in report.checks] == [3]


def test_strides_tell_calls_apart():
    function = custom(torch.sin, lambda _, x, dy: dy * x.cos() * (1 if x.is_contiguous() else 2))
    with watch() as report:
        function(leaf(3, 3))
        function(leaf(3, 3).T)
    assert "it fails on 1 of the calls that were checked, and passes on 1" in report.checks[0].notes


def test_settings_that_never_repeat_are_capped_and_leave_room_for_a_new_shape():
    with watch() as report:
        for step in range(MOST_VALUES + 10):
            sine(leaf(2), 1.0, step)
        sine(leaf(1), 2.0, -1)
    assert report.verdict == "fail" and "10 calls were not checked" in str(report)


def test_a_function_that_cannot_be_checked_does_not_stop_the_others():
    with watch() as report:
        custom(torch.sin, lambda *_: 1 / 0)(leaf(3))
        sine(leaf(3))
    assert [check.verdict for check in report.checks] == ["inconclusive", "pass"]
    assert "ZeroDivisionError" in report.checks[0].report.reason


def test_a_function_is_not_blamed_for_one_that_it_runs():
    with watch() as report:
        Recomputed.apply(lambda x: sine(x, 2.0), leaf(3)).sum().backward()
    assert verdicts(report) == {"Sine": "fail", "Recomputed": "inconclusive"}


def test_generators_and_gradients_are_as_the_block_left_them():
    def noise():
        return random.random() + np.random.rand() + float(torch.rand(()))

    def run():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        layer = torch.nn.Linear(3, 3)
        Recomputed.apply(layer, leaf(2, 3)).sum().backward()
        custom(lambda x: x + noise(), lambda _, x, dy: dy)(leaf(3))
        return layer

    expected = run().weight.grad, noise()
    with watch() as report:
        layer = run()
    assert report and torch.equal(layer.weight.grad, expected[0]) and noise() == expected[1]


def test_an_input_is_kept_as_it_was_before_the_call():
    function = custom(torch.log, lambda _, x, dy: dy / x)
    with watch() as report:
        function(x := leaf(4).exp())
        x.detach().fill_(np.nan)
    assert report


def test_a_uniform_tensor_is_noted():
    with watch() as report:
        sine(torch.ones(3, requires_grad=True))
    assert "x held one value throughout" in str(report)


def test_a_call_in_a_flat_region_is_noted():
    class Rectifier(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.relu())
        backward = staticmethod(lambda _, dy: 0 * dy)

    with watch() as report:
        Rectifier.apply(-1 - leaf(3).abs())
    assert "x had no gradient to speak of" in str(report)


@pytest.mark.parametrize(
    ("first", "later"),
    [(torch.tensor(1.0), torch.tensor(0.5)), (torch.ones(3), torch.tensor([1.0, 0, 1]))],
    ids=["scalar", "mask"],
)
def test_a_forgotten_factor_that_starts_as_ones_is_found(first, later):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda _, x, factor: x * factor)
        backward = staticmethod(lambda _, dy: (dy, None))

    with watch() as report:
        for factor in first, later, first, first:
            Scale.apply(leaf(3), factor)
    assert verdicts(report) == {"Scale": "fail"}


def test_an_object_is_checked_as_it_was_at_the_call_and_is_left_as_it_is():
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda _, x, model: x * (2 if model[0].training else 1))
        backward = staticmethod(lambda _, dy: (dy, None))

    model = torch.nn.Sequential(torch.nn.Identity())
    with watch() as report:
        for is_training in False, True, False:
            Scale.apply(leaf(3), model.train(is_training))
    assert verdicts(report) == {"Scale": "fail"}
    assert not model[0].training


@pytest.mark.parametrize("reach", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_a_module_that_a_call_reaches_keeps_its_buffers_and_is_noted(reach):
    norm = torch.nn.BatchNorm1d(3)
    with watch() as report:
        Recomputed.apply(reach(norm), leaf(8, 3))
        mean = norm.running_mean.clone()
    assert report and "their gradients were not checked" in str(report)
    assert norm.num_batches_tracked == 1 and norm.running_mean.equal(mean)
    assert norm.weight.grad is None


@pytest.mark.parametrize("name", ["torch", "paddle"])
@pytest.mark.parametrize(
    ("uses", "slip", "verdict"), [([1], 1, "pass"), ([1, 0], 1, "fail"), ([1], 1.1, "fail")]
)
def test_an_ignored_dy_is_a_fault_only_if_the_script_gives_one(name, uses, slip, verdict):
    package = paddle = pytest.importorskip(name)

    class WithStatistic(torch.autograd.Function if package is torch else paddle.autograd.PyLayer):
        forward = staticmethod(lambda _, x: (x.exp(), 2 * x))
        backward = staticmethod(lambda _, ignored, dy: 2 * slip * dy)

    x = leaf(3) if package is torch else paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    with watch() as report:
        for k in uses:
            WithStatistic.apply(x)[k].sum().backward()
    assert report.verdict == verdict
    assert ("gives output 0 no dy" in str(report)) == (verdict == "pass")


class RightOnlyInReverse(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.exp())
    setup_context = staticmethod(lambda ctx, inputs, y: ctx.save_for_backward(y))
    backward = staticmethod(lambda ctx, dy: dy * ctx.saved_tensors[0].detach())
    jvp = staticmethod(lambda _, dx: 1 * dx)


def with_dual(f, x):
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        f(torch.autograd.forward_ad.make_dual(x.detach(), torch.ones(3)))


@pytest.mark.parametrize(
    ("use", "modes"),
    [
        (lambda f, x: f(x).sum().backward(), {"reverse": "pass"}),
        (with_dual, {"forward": "fail"}),
        (lambda f, x: torch.func.jvp(f, (x.detach(),), (torch.ones(3),)), {"forward": "fail"}),
        (
            lambda f, x: torch.autograd.grad(f(x).sum(), x, create_graph=True),
            {"reverse": "pass", "second": "fail"},
        ),
    ],
    ids=["backward", "dual", "jvp", "create_graph"],
)
def test_the_modes_are_those_that_the_block_takes(use, modes):
    with watch() as report:
        use(RightOnlyInReverse.apply, leaf(3))
    rows = report.checks[0].report.inputs
    assert {row.mode for row in rows} == modes.keys()
    assert {row.mode for row in rows if row.verdict == "fail"} == {
        mode for mode in modes if modes[mode] == "fail"
    }
    with watch(modes="reverse") as report:
        use(RightOnlyInReverse.apply, leaf(3))
    assert report


def test_autocast_is_as_it_was():
    function = custom(
        lambda x: (x @ torch.eye(4)).float() * (1 + torch.is_autocast_enabled("cpu")),
        lambda _, x, dy: dy,
    )
    with watch() as report, torch.autocast("cpu"):
        function(leaf(8, 4))
    assert report.verdict == "fail"


def test_a_function_with_no_differentiable_output_is_skipped():
    class Rank(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.argsort())

    with watch() as report:
        Rank.apply(sine(leaf(4)))
    assert report and verdicts(report) == {"Sine": "pass", "Rank": "skipped"}


@pytest.mark.parametrize("slip", [1.0, 1.01])
@pytest.mark.parametrize("how", ["reentrant", "checkpoint", "func"])
def test_calls_under_pytorchs_own_wrappers(how, slip):
    from torch.utils.checkpoint import checkpoint

    def loss(x):
        return sine(x, slip).sum()

    with watch() as report:
        if how == "func":
            torch.vmap(torch.func.grad(loss))(leaf(3, 4).detach())
        else:
            checkpoint(loss, leaf(4), use_reentrant=how == "reentrant").backward()
    assert verdicts(report) == {"Sine": "pass" if slip == 1 else "fail"}


def test_a_custom_op_on_lists():
    @torch.library.custom_op("watched::total", mutates_args=())
    def total(xs: list[torch.Tensor], *, scale: float) -> torch.Tensor:
        return scale * sum(xs)

    total.register_autograd(lambda _, dy: [dy, dy])
    with watch(only="watched::*") as report:
        torch.ops.watched.total([leaf(3), leaf(3) + 1], scale=2.0)
    assert verdicts(report) == {"total": "fail"}


def test_a_triton_op_is_the_users():
    @torch.library.triton_op("watched::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_autograd(lambda _, dy: dy)
    with watch() as report:
        double(leaf(3))
    assert verdicts(report) == {"double": "fail"}


class WithClassMethods(torch.autograd.Function):
    @classmethod
    def forward(cls, ctx, scores):
        return 2 * scores

    @classmethod
    def backward(cls, ctx, dy):
        return dy


class Inherited(WithClassMethods):
    pass


class WithoutCode(torch.autograd.Function):
    forward = staticmethod(partial(lambda k, _, x: k * x, 2))
    backward = staticmethod(partial(lambda k, _, dy: k * dy, 1))


class Borrowed(torch.autograd.Function):
    forward = staticmethod(torch.nn.functional.softsign)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda _, dy: dy)


@pytest.mark.parametrize("kind", [WithClassMethods, Inherited, WithoutCode, Borrowed])
def test_a_class_is_the_users_however_it_gets_its_methods(kind):
    with watch() as report:
        kind.apply(leaf(3))
    assert verdicts(report) == {kind.__name__: "fail"}
    file, line = report.checks[0].place.rsplit(":", 1)
    assert linecache.getline(file, int(line)).startswith(f"class {kind.__name__}(")
    if issubclass(kind, WithClassMethods):
        assert report.checks[0].variables == {"input 0": "scores"}


def test_a_compiled_call_is_judged_by_the_step_and_an_eager_one_beside_it_is_seen():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, dy):
            return dy

    with watch() as report:
        compiled = torch.compile(lambda x: Double.apply(x) + 1, backend="aot_eager", fullgraph=True)
        sine(compiled(leaf(4))).sum().backward()
    assert verdicts(report) == {"Double": "fail", "Sine": "pass"}


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_pylayer_under_to_static_runs_and_does_not_pass(full_graph):
    paddle = pytest.importorskip("paddle")

    class Double(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, dy):
            return dy

    def function(x):
        return Double.apply(x + 1) + 1

    x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    with watch() as report:
        paddle.jit.to_static(function, full_graph=full_graph)(x).sum().backward()
    assert x.grad.tolist() == [1, 1] and verdicts(report)["Double"] != "pass"


def test_a_pylayer_that_was_bound_before():
    paddle = pytest.importorskip("paddle")

    class Double(paddle.autograd.PyLayer):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, dy: dy)

    double, x = Double.apply, paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    with watch() as report:
        double(x)
    assert verdicts(report) == {"Double": "fail"}
