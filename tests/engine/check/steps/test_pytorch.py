"""Whole steps in PyTorch: each right loop passes, and each fault fails in its place."""

import math

import pytest

from paddle_netop.engine import watch

torch = pytest.importorskip("torch")
import step_cases as cases  # noqa: E402

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def steps_alone(monkeypatch):
    """The functions' own checks take most of the time, and must not be what finds a fault."""
    from paddle_netop.engine.check.watch.verdicts import FunctionChecks

    monkeypatch.setattr(FunctionChecks, "findings", lambda *_: [])


def watched(case, *args, **options):
    with watch(**options) as report:
        case(*args)
    return report


@pytest.mark.parametrize("name", cases.RIGHT)
def test_a_right_loop_passes(name, steps_alone):
    report = watched(cases.RIGHT[name])
    assert report, str(report)


@pytest.mark.parametrize("name", cases.PAIRS)
def test_a_fault_fails_in_its_place_and_its_twin_passes(name, steps_alone):
    case, words = cases.PAIRS[name]
    report = watched(case, False)
    assert report, str(report)
    report = watched(case, True)
    assert report.verdict == "fail", str(report)
    assert [word for word in words if word not in str(report)] == [], str(report)


def notes_of(report):
    return " ".join(note for check in (*report.steps, *report.checks) for note in check.notes)


def test_the_first_steps_and_a_thinning_sample_are_checked():
    report = watched(cases.train, cases.mlp(), None, 20)
    assert [check.name for check in report.steps] == ["1", "2", "3", "4", "8", "16"]
    assert report and not report.checks


def test_rounding_is_measured_apart_from_the_formula():
    model, x = cases.mlp().bfloat16(), torch.randn(5, 6).bfloat16()
    wide = cases.mlp().double()
    wide.load_state_dict(model.state_dict())
    wide(x.double()).square().mean().backward()
    with watch() as report:
        model(x).square().mean().backward()
    rows = {row.name: row for row in report.steps[0].report.inputs}
    for (name, narrow), exact in zip(model.named_parameters(), wide.parameters()):
        error = (narrow.grad - exact.grad).norm() / exact.grad.norm()
        assert rows[f"model.{name}"].rounding == pytest.approx(float(error), 1e-6)
        assert rows[f"model.{name}"].resolution.formula < 1e-4


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, dy: -dy)


@pytest.mark.parametrize(
    "options",
    [
        {"surrogates": "Rev*"},
        {"skip": "Reverse"},
        {"only": "Sine"},
        {"references": {"Reverse": lambda x: 2 * x.detach() - x}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_declared_function_is_taken_at_its_word_and_the_rest_is_checked(options):
    def model(slope):
        return cases.mlp(cases.Layer(cases.sine(slope)), cases.Layer(Reverse.apply))

    assert watched(cases.train, model(1), None, 1, **options)
    assert "wrong at Sine" in str(watched(cases.train, model(1.1), None, 1, **options))


def test_an_undeclared_one_fails_and_so_does_a_wrong_reference():
    model = cases.mlp(cases.Layer(Reverse.apply))
    assert "wrong at Reverse" in str(watched(cases.train, model, None, 1))
    report = watched(cases.train, model, None, 1, references={"Reverse": lambda x: 1 * x})
    assert report.verdict == "fail"


def test_a_hook_can_be_declared():
    for name, hook in {
        "a_hook_on_an_activation": "halve",
        "a_hook_on_a_parameter": "clamp",
    }.items():
        assert watched(cases.PAIRS[name][0], True, surrogates=hook)


class Outside(torch.autograd.Function):
    forward = staticmethod(lambda _, x: torch.from_numpy(x.detach().numpy().round()))
    backward = staticmethod(lambda _, dy: dy)


@pytest.mark.parametrize("function", [cases.Spike, cases.Quantise, Outside])
def test_a_surrogate_is_listed_and_fails_nothing(function):
    report = watched(cases.train, cases.mlp(cases.Layer(function.apply)), None, 1)
    assert report and "surrogate" in notes_of(report), str(report)


def test_a_wrong_backward_of_a_masked_product_is_no_surrogate(steps_alone):
    class Relu(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * (x > 0))
        backward = staticmethod(lambda _, dy: dy)

    assert watched(cases.train, cases.mlp(cases.Layer(Relu.apply))).verdict == "fail"


def test_an_opaque_function_is_left_to_its_own_check():
    report = watched(cases.train, cases.mlp(cases.Layer(cases.sine(1.1, outside=True))), None, 1)
    assert report.steps[0].verdict == "pass" and report.verdict == "fail"


def test_a_factor_that_makes_up_for_a_detach_is_right_in_its_place():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x)
        backward = staticmethod(lambda _, dy: 2 * dy)

    layer = cases.Layer(lambda x: Twice.apply(x) * x.detach())
    report = watched(cases.train, cases.mlp(layer), None, 1)
    assert report and "right in its place" in notes_of(report) and "makes up" in notes_of(report)
    assert watched(cases.train, cases.mlp(layer), None, 1, strict=True).verdict == "fail"


def test_a_function_that_fails_only_in_a_step_that_was_not_checked_still_fails():
    class Abs(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.abs())
        backward = staticmethod(lambda _, dy: dy)

    w = torch.rand(4, requires_grad=True)
    with watch() as report:
        for step in range(1, 7):
            Abs.apply(-w if step == 6 else w).sum().backward()
    assert {check.verdict for check in report.steps} == {"pass"} and report.verdict == "fail"


def test_a_gradient_for_an_input_that_is_never_read_is_inconclusive():
    class Attach(torch.autograd.Function):
        forward = staticmethod(lambda _, value, x: value.clone())
        backward = staticmethod(lambda _, dy: (None, dy.expand(3)))

    x = torch.randn(3, requires_grad=True)
    with watch() as report:
        Attach.apply(torch.tensor(sum(x.tolist())), x).backward()
    assert report.verdict == "inconclusive" and "never reads" in str(report)


def test_a_stop_gradient_is_listed_with_its_size():
    x = torch.randn(9, requires_grad=True)
    with watch() as report:
        (x * x.detach()).sum().backward()
    assert report and "changes the gradient by 50%" in notes_of(report)


def test_a_write_from_outside_any_function_names_what_gets_no_gradient():
    model = torch.nn.ModuleDict({"inner": cases.mlp(), "norm": torch.nn.LayerNorm(3)})

    def loss(x):
        h = model.inner(x)
        y = torch.empty_like(h)
        y.numpy()[:] = h.detach().numpy() * model.norm.weight.detach().numpy()
        return (h + y).square().sum()

    report = watched(cases.train, model, loss, 1)
    assert report.verdict == "inconclusive" and "norm.weight" in str(report)


def test_a_triton_kernel_with_no_function_around_it_loses_a_gradient():
    triton = pytest.importorskip("triton")
    tl = triton.language

    @triton.jit
    def scale(x, w, y, N: tl.constexpr):
        columns = tl.arange(0, N)
        row = tl.program_id(0) * N + columns
        tl.store(y + row, tl.load(x + row) * tl.load(w + columns))

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(8))

        def forward(self, x):
            scale[(len(x),)](x, self.gain, y := torch.empty_like(x), 8)
            return x + y

    text = str(watched(cases.train, cases.mlp(Scale())))
    assert "wrong at scale" in text and "1.gain gets no gradient" in text


@pytest.mark.parametrize("fault", ["never steps", "are reset", "no optimizer holds"])
def test_gradients_that_no_optimizer_uses_are_a_warning(fault):
    model = cases.mlp()
    with watch() as report:
        optimizer = torch.optim.SGD((model[0] if "holds" in fault else model).parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad() if "reset" in fault else None
            model(torch.randn(5, 6)).sum().backward()
        optimizer.step() if "never" not in fault else None
    assert report and fault.replace("never steps", "ever takes a step") in str(report)


@pytest.mark.parametrize("slope", [1, 1.1])
def test_a_model_over_the_budget_is_checked_in_part(slope, steps_alone):
    layers = [torch.nn.Linear(100, 100) for _ in range(20)]
    ends = torch.nn.Linear(6, 100), *layers, cases.Layer(cases.sine(slope)), torch.nn.Linear(100, 1)
    report = watched(cases.train, torch.nn.Sequential(*ends), step_memory=1e-3)
    assert report.verdict == ("pass" if slope == 1 else "fail"), str(report)
    assert "checked in part" in notes_of(report)


def test_a_step_on_another_thread_is_checked():
    from threading import Thread

    with watch() as report:
        (thread := Thread(target=cases.PAIRS["a_hook_on_a_parameter"][0], args=[True])).start()
        thread.join()
    assert report.verdict == "fail"


def test_the_script_has_its_own_modes_and_generator_afterwards():
    state = torch.manual_seed(0).get_state()
    cases.train(alone := cases.mlp(torch.nn.Dropout()))
    after = torch.get_rng_state()
    torch.set_rng_state(state)
    with watch():
        cases.train(model := cases.mlp(torch.nn.Dropout()))
    assert all(
        map(torch.equal, [after, *alone.parameters()], [torch.get_rng_state(), *model.parameters()])
    )
    assert not torch._C._len_torch_dispatch_stack()


def test_a_parameter_that_leaves_as_a_number_and_gets_no_gradient_is_no_pass():
    model = cases.mlp()
    model.scale = torch.nn.Parameter(torch.tensor(0.3))
    report = watched(cases.train, model, lambda x: (math.exp(model.scale) * model(x)).sum())
    assert report.verdict == "inconclusive" and "scale: it gets no gradient" in str(report)


def test_a_sharded_model_needs_no_optimizer(monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist, model = torch.distributed, cases.mlp()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with watch() as report:
            mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
            for part in model[0], model:
                fully_shard(part, mesh=mesh)
            for _ in range(2):
                model(torch.randn(5, 6)).square().mean().backward()
    finally:
        dist.destroy_process_group()
    assert report and [len(step.report.inputs) for step in report.steps] == [4, 4], str(report)


@pytest.mark.parametrize(("slope", "verdict"), [(1, "pass"), (1.02, "fail")])
def test_a_solver_is_right_to_its_own_tolerance(slope, verdict):
    class Solve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, b):
            x = torch.zeros_like(b)
            while (x / 2 + b - x).abs().max() > 1e-4:
                x = x / 2 + b
            return x

        backward = staticmethod(lambda _, dx: 2 * slope * dx)

    with watch() as report:
        Solve.apply(torch.randn(5, requires_grad=True)).sin().sum().backward()
    assert report.verdict == verdict, str(report)
    assert verdict == "fail" or "0.001 was accepted" in str(report)


@pytest.mark.parametrize("is_detached", [False, True])
def test_an_opaque_function_must_not_read_a_tensor_that_needs_a_gradient(is_detached, steps_alone):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * rate * (x.sum().item() < math.inf))
        backward = staticmethod(lambda _, dy: dy * rate)

    x = torch.randn(4, requires_grad=True)
    with watch() as report:
        rate = x.cos().detach() if is_detached else x.cos()
        Scale.apply(x).sum().backward()
    assert report.verdict == ("pass" if is_detached else "inconclusive"), str(report)
