"""Triton kernels with no GPU: what they compute, their derivatives, and their contracts."""

import inspect

import numpy as np
import pytest
from support import ROOT, custom

from paddle_netop.engine import gradcheck, watch
from paddle_netop.engine.check.replay.kernels import kernels_on_the_cpu

pytestmark = pytest.mark.frameworks
torch, triton = map(pytest.importorskip, ["torch", "triton"])
tl, libdevice = triton.language, pytest.importorskip("triton.language.extra.libdevice")
tanh = libdevice.tanh
N = 16


@pytest.fixture(autouse=True)
def _on_the_cpu():
    torch.manual_seed(0)
    with kernels_on_the_cpu():
        yield


def half(*shape):
    return torch.randn(*shape).bfloat16()


@triton.jit
def on_a_block(x_ptr, y_ptr, body: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(y_ptr + at, body(tl.load(x_ptr + at)))


def launched(body, x):
    on_a_block[1,](x.contiguous(), y := torch.empty(N, N, dtype=x.dtype), body, N)
    return y


@triton.jit
def _linear_recurrence(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def softmax(x):
    e = tl.exp(x - tl.max(x, 1, keep_dims=True))
    return e / e.sum(1)[:, None]


@triton.jit
def products(x):
    return tl.dot(x, x.T, input_precision="ieee") - tl.trans(x) / 3


@triton.jit
def scans(x):
    return tl.cumsum(x, 1, reverse=True) + tl.associative_scan((x, x), 0, _linear_recurrence)[1]


@triton.jit
def library(x):
    return tanh(x) + libdevice.log1p(x * x) * tl.erf(x) + libdevice.pow(tl.abs(x) + 1, 1.5)


@triton.jit
def logic(x):
    return tl.where(x > -1 and not x > 1, tl.log(x + 1), min(x, 0.5 * x))


@triton.jit
def loops(x):
    total = tl.zeros_like(x)
    for k in range(1, 4):
        total += x * x / k.to(tl.float32)
    return total


@triton.jit
def halves(x):
    even, odd = tl.split(x.reshape(16, 8, 2))
    return tl.join(even * odd, even).reshape(16, 16)


def _recurrence(x):
    rows = [x[0]]
    for row in x[1:]:
        rows.append(rows[-1] * row + row)
    return torch.stack(rows)


BODIES = {
    softmax: lambda x: x.softmax(1),
    products: lambda x: x @ x.T - x.T / 3,
    scans: lambda x: x.flip(1).cumsum(1).flip(1) + _recurrence(x),
    library: lambda x: x.tanh() + (x * x).log1p() * x.erf() + (x.abs() + 1) ** 1.5,
    logic: lambda x: torch.where(x.abs() < 1, (x.clamp(min=-0.99999) + 1).log(), x.minimum(x / 2)),
    loops: lambda x: x * x * 11 / 6,
    halves: lambda x: torch.stack([x[:, ::2] * x[:, 1::2], x[:, ::2]], -1).flatten(1),
}


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.__name__)
@pytest.mark.parametrize("slip", [1, 1.001])
def test_a_kernel_computes_what_pytorch_does_and_so_does_its_derivative(body, slip):
    def backward(_, x, dy):
        return slip * torch.func.vjp(BODIES[body], x)[1](dy)[0]

    x = torch.randn(N, N)
    torch.testing.assert_close(launched(body, x), BODIES[body](x))
    report = gradcheck(custom(lambda x: launched(body, x), backward), [x], contracts=False)
    assert report.verdict == ("pass" if slip == 1 else "fail")
    assert report.forward_calls < 30 and (slip > 1 or report.inputs[0].resolution.formula < 1e-5)


def test_each_function_has_its_derivatives():
    from paddle_netop.engine.check.replay.triton.functions import RULES

    for name, (function, *slopes) in RULES.items():
        point = [np.array([0.31, 0.77]) + k / 9 + (name == "acosh") for k in range(len(slopes))]
        for k, slope in enumerate(slopes):
            ahead, behind = (
                function(*point[:k], point[k] + h, *point[k + 1 :]) for h in (1e-6, -1e-6)
            )
            expected = (ahead - behind) / 2e-6
            np.testing.assert_allclose(
                slope(*point, function(*point)) + 0 * ahead, expected, 1e-6, 1e-9
            )


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bf16", "bfloat16"),
        ("fp16", "float16"),
        ("fp8e4nv", "float8_e4m3fn"),
        ("fp8e5", "float8_e5m2"),
    ],
)
def test_casts_round_as_pytorchs_do(name, dtype):
    @triton.jit
    def cast(x_ptr, y_ptr, TYPE: tl.constexpr):
        tl.store(y_ptr + tl.arange(0, 1024), tl.load(x_ptr + tl.arange(0, 1024)).to(TYPE))

    x = torch.randn(1024).clamp(-3, 3) * 2.0 ** torch.randint(-18, 7, (1024,))
    x[:512] = x[:512].bfloat16()  # which makes ties
    cast[1,](x, y := torch.empty(1024, dtype=getattr(torch, dtype)), tl.dtype(name))
    assert y.float().equal(x.to(y.dtype).float())


@triton.jit
def square(x):
    return tl.dot(x, x)


def test_a_dot_of_float32_is_in_tf32_and_that_is_no_failure():
    x = torch.randn(N, N)
    short = (x.view(torch.int32) & -0x2000).view(torch.float32)
    torch.testing.assert_close(launched(square, x), short @ short)
    function = custom(lambda x: launched(square, x), lambda _, x, dy: dy @ x.T + x.T @ dy)
    assert gradcheck(function, [x], strict=True)
    assert gradcheck(function, [x], reference=lambda x: x @ x)


@triton.jit
def column_sums(x_ptr, y_ptr, width, FAULT: tl.constexpr):
    columns = tl.arange(0, 8)
    inside = columns < width + (FAULT == "overrun")
    row = tl.load(x_ptr + tl.program_id(0) * width + columns, inside)  # within tensors
    if FAULT == "race":
        total = row + tl.load(y_ptr + columns, columns < width)
        tl.store(y_ptr + columns, total, columns < width)  # distinct stores
    else:
        tl.atomic_add(y_ptr + columns, row, columns < width)  # written first


def summing(fault=None, dtype=torch.float32):
    def forward(x):
        y = (torch.empty if fault == "empty" else torch.zeros)(x.shape[1], dtype=dtype)
        column_sums[len(x),](x.contiguous(), y.fill_(0) if fault is None else y, x.shape[1], fault)
        return y

    return custom(forward, lambda _, x, dy: dy.expand_as(x).to(x.dtype))


def test_atomics():
    assert gradcheck(summing(), [half(5, 7)], strict=True)


@pytest.mark.parametrize(
    ("fault", "contract"),
    [("overrun", "within tensors"), ("race", "distinct stores"), ("empty", "written first")],
)
def test_a_fault_in_memory_names_its_line(fault, contract):
    lines, first = inspect.getsourcelines(column_sums.fn)
    line = first + next(k for k, text in enumerate(lines) if text.endswith(f"# {contract}\n"))
    report = gradcheck(summing(fault), [half(5, 7)])
    assert report.cause.startswith(f"{contract}: at ") and f"test_triton.py:{line}," in report.cause


@triton.jit
def accumulate(x_ptr, y_ptr, rows):
    total = tl.zeros([8], tl.bfloat16)
    for row in range(rows):
        total += tl.load(x_ptr + row * 8 + tl.arange(0, 8))
    tl.store(y_ptr + tl.arange(0, 8), total)


def test_a_bfloat16_accumulator_is_named():
    def backward(_, x, b, dy):
        accumulate[1,](dy.contiguous(), db := torch.empty_like(b), len(dy))
        return dy, db

    report = gradcheck(custom(torch.add, backward), [half(300, 8), half(8)], wrt=1)
    (warning,) = (contract.problem for contract in report.contracts if contract.is_warning)
    line = inspect.getsourcelines(accumulate.fn)[1] + 4
    assert report and "add in bfloat16" in warning and f"test_triton.py:{line} " in warning


@triton.heuristics({"EVEN": lambda arguments: arguments["count"] % 16 == 0})
@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32, 64)], key=["count"])
@triton.jit
def double(x_ptr, y_ptr, count, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if EVEN:  # of 16, and not of the block
        tl.store(y_ptr + at, 2 * tl.load(x_ptr + at))
    else:
        tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, at < count), at < count)


def doubled(x):
    grid = lambda given: (triton.cdiv(len(x), given["BLOCK"]),)  # noqa: E731
    double[grid](x.contiguous(), y := torch.empty(len(x), dtype=x.dtype), len(x))
    return y


def test_a_sweep_tries_each_configuration():
    function = custom(doubled, lambda _, x, dy: doubled(dy))
    assert gradcheck(function, [half(32)]) and gradcheck(function, lambda n: [half(n)], sweep=[50])
    report = gradcheck(function, lambda n: [half(n)], sweep=[32])
    assert "within tensors" in report.cause and "double with {'BLOCK': 64}" in report.cause


@triton.jit
def by_block_pointer(x_ptr, y_ptr):
    x = tl.load(
        tl.make_block_ptr(x_ptr, (8, 8), (8, 1), (0, 0), (16, 8), (1, 0)), boundary_check=(0,)
    )
    target = tl.make_block_ptr(y_ptr, (8, 8), (1, 8), (0, -8), (16, 8), (0, 1))
    tl.store(tl.advance(target, (0, 8)), x * x, boundary_check=(0,))


@triton.jit
def by_descriptor(x_ptr, y_ptr):
    x = tl.make_tensor_descriptor(x_ptr, (8, 8), (8, 1), (16, 8)).load((0, 0))
    tl.make_tensor_descriptor(y_ptr, (8, 8), (8, 1), (8, 16)).store((0, 0), (x * x).T)


@pytest.mark.parametrize("kernel", [by_block_pointer, by_descriptor], ids=lambda k: k.__name__)
def test_blocks_that_overhang(kernel):
    if kernel is by_block_pointer and not triton.__version__.startswith("3.8."):
        pytest.skip("this Triton has no block pointers")

    def forward(x):
        kernel[1,](x.contiguous(), y := torch.empty(8, 8, dtype=x.dtype))
        return y

    assert forward(x := half(8, 8)).equal((x * x).T)
    assert gradcheck(custom(forward, lambda _, x, dy: 2 * x * dy.T), [x])


@triton.jit
def in_assembly(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


def test_inline_assembly_is_inconclusive_and_named():
    function = custom(lambda x: launched(in_assembly, x), lambda _, x, dy: dy)
    report = gradcheck(function, [torch.randn(N, N)])
    assert report.verdict == "inconclusive" and "uses inline assembly" in report.reason


def test_a_watch_runs_and_checks_kernels_and_leaves_triton_as_it_was():
    load, namespace = tl.load, set(globals())
    with watch() as report:
        custom(doubled, lambda _, x, dy: 1.001 * doubled(dy))(
            half(20).requires_grad_()
        ).sum().backward()
    assert report.verdict == "fail" and tl.load is load and set(globals()) == namespace


def test_the_manuals_example_fails_until_it_is_mended(cli, tmp_path):
    source = (ROOT / "docs" / "examples" / "triton_norm.py").read_text(encoding="utf-8")
    for name, text, status in (
        ("as_is", source, 1),
        ("mended", source.replace("/ BLOCK", "/ width"), 0),
    ):
        (tmp_path / f"{name}.py").write_text(text, encoding="utf-8")
        assert cli(f"paddle-gradcheck fn {name}.py").status == status
