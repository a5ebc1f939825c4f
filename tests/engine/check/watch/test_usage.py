"""In a watch, a broken contract fails only where the watched code meets it."""

import pytest
from support import custom

from paddle_netop.engine import gradcheck, watch
from paddle_netop.engine.check.usage import layout_of, strides_in

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")


def leaf(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).requires_grad_()


def outcome(use, **options):
    with watch(**options) as report:
        use()
    (check,) = report.checks
    return check.verdict, [contract.name for contract in check.contracts if contract.problem]


def spends_its_input(_, x, dy):
    return x.data.cos_().mul_(dy).clone()


def twice(y):
    y.sum().backward(retain_graph=True), y.sum().backward()


def test_a_backward_that_spends_what_it_saved():
    function, broken = custom(torch.sin, spends_its_input), ["repeated backward"]
    assert outcome(lambda: function(leaf(4)).sum().backward()) == ("pass", broken)
    assert outcome(lambda: function(leaf(4)).sum().backward(), strict=True) == ("fail", broken)
    assert outcome(lambda: twice(function(leaf(4)))) == ("fail", broken)
    assert gradcheck(function, [leaf(4)]).verdict == "fail"


def test_a_backward_that_refuses_to_run_twice_only_warns_anywhere():
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slopes = [x.cos()]
            return x.sin()

        backward = staticmethod(lambda ctx, dy: dy * ctx.slopes.pop())

    report = gradcheck(Once.apply, [leaf(4)])
    assert report and "warning: repeated backward: a second backward raised" in str(report)


RESIDUALS = {
    "alone": lambda f, x: f(x).square().sum().backward(),
    "reshaped": lambda f, x: f(x).view(-1).square().sum().backward(),
    "given": lambda f, x: f(x).backward(torch.ones(3, 4)),
    "joined": lambda f, x: torch.cat([x, f(x)]).square().sum().backward(),
    "residual": lambda f, x: (x + f(x)).square().sum().backward(),
    "reshaped residual": lambda f, x: (x.view(-1) + f(x).view(-1)).norm().backward(),
    "residual of a view": lambda f, x: (x + f(x.view(-1)).view(3, 4)).norm().backward(),
    "joined residual": lambda f, x: torch.cat([x, x + f(x)]).square().sum().backward(),
    "turned residual": lambda f, x: ((x + f(x)).T.contiguous() ** 2).sum().backward(),
    "given to a residual": lambda f, x: (x + f(x)).backward(torch.ones(3, 4)),
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_overwriting_dy_fails_just_where_it_spoils_the_gradient(name):
    def gradient(function):
        RESIDUALS[name](function, 2 * (x := leaf(3, 4)))
        return x.grad

    function = custom(torch.sin, lambda _, x, dy: dy.contiguous().mul_(x.cos()))
    is_right = torch.allclose(gradient(function), gradient(torch.sin))
    assert outcome(lambda: gradient(function)) == ("pass" if is_right else "fail", ["dy unchanged"])


def by_rows(_, x, dy):
    """Follows the stride between rows, and takes each row for dense."""
    room = dy.untyped_storage().nbytes() // dy.itemsize - dy.storage_offset()
    if dy.stride(0) * (len(dy) - 1) + dy.shape[1] > room:
        return torch.zeros_like(x)
    return x.cos() * dy.as_strided(dy.shape, (dy.stride(0), 1))


@pytest.mark.parametrize(
    ("loss", "verdict"),
    [
        (lambda y: y.square().sum(), "pass"),
        (lambda y: torch.cat([y, y.detach()], 1).square().sum(), "pass"),
        (lambda y: y.sum(0).square().sum(), "pass"),
        (lambda y: y.sum(), "fail"),
        (lambda y: (y.T.contiguous() * torch.arange(12.0).view(4, 3)).sum(), "fail"),
    ],
    ids=["dense", "gaps between rows", "rows alike", "broadcast", "transposed"],
)
def test_a_layout_of_dy_counts_if_the_script_gives_it(loss, verdict):
    function = custom(torch.sin, by_rows)
    assert outcome(lambda: loss(function(leaf(3, 4))).backward()) == (verdict, ["dy layout"])


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[:, ::2], lambda x: x[:, :3], lambda x: x[0].expand(5, 6)]
)
def test_a_layout_is_the_same_at_another_size(view):
    layout = layout_of((y := view(torch.ones(4, 6))).shape, y.stride())
    assert layout_of((7, 9), strides_in(layout, (7, 9))) == layout != layout_of((7, 9), (9, 1))


def test_a_subset_counts_if_the_script_asks_for_it():
    def backward(ctx, a, b, dy):
        return dy * b, dy * a if ctx.needs_input_grad[0] else None

    product = custom(torch.mul, backward)
    assert outcome(lambda: product(leaf(3), leaf(3) + 1)) == ("pass", ["wanted subsets"])
    assert outcome(lambda: product(leaf(3).detach(), leaf(3) + 1))[0] == "fail"


def test_a_dy_of_none_counts_if_the_script_gives_one():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return 2 * x, 3 * x

        backward = staticmethod(
            lambda _, da, db: da if db is None else 3 * db + 2 * (0 if da is None else da)
        )

    for uses, verdict in (slice(2), "pass"), (slice(1, 2), "pass"), (slice(1), "fail"):
        found = outcome(lambda uses=uses: sum(Pair.apply(leaf(3))[uses]).square().sum().backward())
        assert found == (verdict, ["partial dy"])


def test_a_nan_in_the_scripts_own_gradient_fails():
    size = custom(torch.abs, lambda _, x, dy: dy * x / x.abs())
    assert outcome(lambda: size(leaf(4).relu()).sum().backward()) == ("fail", ["finite gradient"])


def test_a_dy_can_be_swapped_afterwards():
    with watch() as report:
        custom(torch.neg, lambda _, x, dy: -dy)(leaf(3)).backward(dy := torch.ones(3))
        torch.utils.swap_tensors(dy, torch.zeros(3))
    assert report


def test_every_contract_is_tried():
    function = custom(torch.sin, lambda _, x, dy: dy.contiguous().mul_(x.data.cos_()))
    broken = [c.name for c in gradcheck(function, [leaf(4)]).contracts if c.fails]
    assert broken == ["repeated backward", "dy unchanged"]


def test_a_call_that_no_gradient_reaches_is_left_out():
    class Rough(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, dy: dy)

    with watch() as report:
        x = custom(torch.sin, lambda _, x, dy: dy * x.cos())(leaf(3))
        (x * Rough.apply(x).detach()).sum().backward()
    assert [check.verdict for check in report.checks] == ["pass", "skipped"]


def test_a_class_with_its_own_apply_is_called_below_it():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x, factor: factor * x)
        backward = staticmethod(lambda _, dy: (2 * dy, None))

        @classmethod
        def apply(cls, x):
            return super().apply(x, 2.0)

    assert outcome(lambda: Doubled.apply(leaf(3))) == ("pass", [])


def with_slope(function):
    class Wrapper(torch.autograd.Function):
        forward = staticmethod(lambda _, x: function(x))
        backward = staticmethod(lambda _, dy: 2 * dy)

    return Wrapper.apply


def test_a_function_behind_a_decorator_has_its_authors_name():
    @with_slope
    def double(x):
        return 2 * x

    @with_slope
    def triple(x):
        return 3 * x

    with watch() as report:
        double(triple(leaf(3)))
    assert [(c.type, c.verdict) for c in report.checks] == [("triple", "fail"), ("double", "pass")]
