"""A function meets the caller's strides, classes and containers, and is held to more contracts."""

from collections import UserDict, namedtuple
from types import MappingProxyType

import pytest
from support import custom

from paddle_netop.engine import gradcheck

pytestmark = pytest.mark.frameworks
torch, jax = map(pytest.importorskip, ["torch", "jax"])
Pair = namedtuple("Pair", "x w")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def as_if_dense(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


IGNORES_STRIDES = custom(torch.sin, lambda _, x, dy: dy * as_if_dense(x).cos())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", [torch.t, lambda x: x[:, ::2]])
def test_the_function_sees_the_callers_strides(view, dtype):
    x = view(torch.randn(12, 20, dtype=dtype))
    assert gradcheck(torch.sin, [x])
    assert gradcheck(IGNORES_STRIDES, [x]).verdict == "fail"


def test_the_function_sees_the_callers_subclass():
    class Scaled(torch.Tensor):
        pass

    x = torch.randn(5).as_subclass(Scaled)
    x.scale = 3
    assert gradcheck(lambda x: x.scale * x.sin(), [x])


@pytest.mark.parametrize("container", [Pair, UserDict, lambda **items: MappingProxyType(items)])
def test_the_function_sees_the_callers_container(container):
    given = container(x=torch.randn(3), w=torch.randn(3))

    def forward(held):
        assert type(held) is type(given)
        x, w = held if isinstance(held, tuple) else held.values()
        return x * w

    report = gradcheck(forward, [given])
    assert report and len(report.inputs) == 2


def test_a_registered_pytree():
    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, x):
            self.x = x

        def tree_flatten(self):
            return [self.x], None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    box = Box(jax.numpy.arange(1.0, 4))
    assert gradcheck(lambda box: Box(box.x**2), [box])
    assert gradcheck(lambda box: box.x * jax.lax.stop_gradient(box.x), [box]).verdict == "fail"


@pytest.mark.parametrize(
    "make", [torch.Tensor.to_sparse, lambda x: x.to(torch.float8_e4m3fn), lambda x: x + 0j]
)
def test_a_constant_of_another_kind_passes_through(make):
    def forward(x, constant):
        return x * constant.to_dense().to(torch.complex64).real

    assert gradcheck(forward, [torch.randn(3, 3).requires_grad_(), make(torch.randn(3, 3))])


@pytest.mark.parametrize("keeps_masks", [True, False])
def test_a_reentrant_checkpoint(keeps_masks):
    from torch.utils.checkpoint import checkpoint

    block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5))

    def forward(x):
        return checkpoint(block, x, use_reentrant=True, preserve_rng_state=keeps_masks)

    report = gradcheck(forward, [torch.randn(4, 8).requires_grad_()])
    assert report.verdict == ("pass" if keeps_masks else "fail")
    assert block[0].weight.grad is None


def test_a_compiled_module():
    block = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())
    compiled, x = torch.compile(block, backend="aot_eager"), torch.randn(3, 4).requires_grad_()
    compiled(x).sum().backward()  # after which it cannot retain its graph
    # PyTorch 2.7 does not compile again for a parameter that has thawed, and drops its gradient.
    waived = ["wanted subsets"] * (torch.__version__ < "2.8")
    assert gradcheck(compiled, [x], modes="all", waive=waived)


def test_an_output_off_the_tape_is_a_fault_if_it_is_an_inputs_only_way_out():
    x, w = torch.randn(2, 5)
    assert gradcheck(lambda x: (x.sin(), x.detach().mean()), [x])
    assert "off the tape" in gradcheck(lambda x, w: (x.sin(), w.detach().sin()), [x, w]).cause


@pytest.mark.parametrize("leftover", [0.0, 7.0])
def test_a_backward_that_leaves_zeros_unwritten(leftover):
    def backward(_, x, dy):
        dx = torch.empty_like(x)
        if not torch.are_deterministic_algorithms_enabled():
            dx.fill_(leftover)  # as the allocator may leave it
        dx[:3] = dy
        return dx

    report = gradcheck(custom(lambda x: x[:3].clone(), backward), [torch.randn(5)])
    assert "uninitialised memory in 2 of 5 elements, first at [3]" in report.cause
    assert "ContextManager" not in report.cause


def needs_every_dy():
    def backward(ctx, x, da, db):
        return 2 * da + 3 * db if db.any() else torch.zeros_like(x)

    return custom(lambda x: (2 * x, 3 * x), backward)


WARNINGS = {
    "inputs unchanged": (lambda x: x.mul_(2).sin(), lambda: torch.randn(4, 5)),
    "input layout": (IGNORES_STRIDES, lambda: torch.randn(4, 5)),
    "partial dy": (needs_every_dy(), lambda: torch.randn(4, 5).double()),
    "finite gradient": (
        lambda x: x.square().sum(-1).sqrt(),
        lambda: torch.randn(4, 5) * torch.arange(4)[:, None],
    ),
}


@pytest.mark.parametrize("name", WARNINGS)
def test_a_warning_fails_only_a_strict_check_and_can_be_waived(name):
    function, make = WARNINGS[name]
    x = make()
    report = gradcheck(function, [x])
    assert report and [c.name for c in report.contracts if c.problem] == [name]
    assert f"warning: {name}: " in str(report)
    assert gradcheck(function, [x], strict=True).cause.startswith(name)
    assert gradcheck(function, [x], strict=True, waive=[name])


def test_a_waiver_switches_off_one_contract_and_no_other():
    def backward(_, x, dy):
        return x.data.cos_() * dy

    function, x = custom(torch.sin, backward), torch.randn(5)
    assert gradcheck(function, [x]).cause.startswith("repeated backward")
    report = gradcheck(function, [x], waive=["repeated backward"])
    assert report and "dy layout" in [contract.name for contract in report.contracts]
