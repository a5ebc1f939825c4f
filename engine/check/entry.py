"""The public way in: `gradcheck`, and `assert_gradients` for tests."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

from ...kernels import errors
from ...kernels.errors import InputError, UserCodeError
from .functions.sizes import check_sizes
from .options import Choice, NameOrNames, Options, Reference, Sweep, UserFunction
from .report import Report
from .watch.blame import ModelCheck

Arguments = ParamSpec("Arguments")


def gradcheck(
    forward: UserFunction,
    inputs: Any,
    backward: UserFunction | None = None,
    seed: int = 0,
    *,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Choice | Sequence[Choice] | None = None,
    require: float | None = None,
    accept: float | None = None,
    reference: Reference | None = None,
    reset: Callable[[], object] | None = None,
    widen: bool = True,
    contracts: bool = True,
    overwrites_dy: bool | None = None,
    sweep: Sweep | None = None,
    modes: NameOrNames = ("reverse",),
    strict: bool = False,
    waive: NameOrNames = (),
    max_calls: int | None = None,
    max_seconds: float | None = None,
    trace: bool = False,
) -> Report:
    """Check the gradients of `forward(*inputs, **kwargs)`. The report is true only on a pass.

    backward: `backward(*inputs, *dys, **kwargs)` returns one gradient per input, and None for an
        integer input. Without it, PyTorch, JAX or Paddle differentiates its own tensors.
    wrt: the positions or names to check. By default, the inputs that are marked for gradients, or
        all floating-point ones if none is, and a module's trainable parameters.
    require: a pass whose `resolution.norm` is coarser than this is inconclusive.
    accept: a relative error that is known and allowed, as in an iterative solver's gradient.
    reference: a plain implementation to compare with, in place of finite differences. On plain
        arrays, its forward and backward as a pair.
    reset: puts other state back, before each call and at the end.
    widen: whether a narrower function may itself be handed float64, where it cannot be replayed.
        Native code under PyTorch or JAX never is.
    contracts: whether to try other layouts of dy, subsets of the gradients and a second backward.
    overwrites_dy: whether backward may. By default an explicit one may, and a framework's not.
    sweep: how many sizes to draw, or a list of sizes. `inputs` is then a function of sizes. Each
        configuration of an autotuned Triton kernel is tried too, even on fixed inputs.
    modes: the derivatives to check: any of "reverse", "forward", "second" and "batched", or "all"
        for those that the function has.
    strict: whether the contracts that only warn fail the check too.
    waive: the names of contracts to skip.
    max_calls, max_seconds: the budget of the probes; by default 10,000 calls and 120 s for each
        gradient. A check that runs out is inconclusive, and gives the resolution that it reached.
    trace: whether each row of the report keeps its `log` of probes, and prints it.
    """
    errors.require(callable(forward), f"forward is {type(forward).__name__}, not a function")
    errors.require(seed >= 0, f"the seed must not be negative, but is {seed}")
    options = Options(
        kwargs=kwargs,
        wrt=wrt,
        require=require,
        accept=accept,
        reference=reference,
        reset=reset,
        widen=widen,
        contracts=contracts,
        overwrites_dy=overwrites_dy,
        sweep=sweep,
        modes=modes,
        strict=strict,
        waive=waive,
        max_calls=max_calls,
        max_seconds=max_seconds,
        trace=trace,
    )
    check = ModelCheck(forward, backward, seed, options)
    if callable(inputs):
        return check_sizes(
            check.run if sweep is None else check.run_configurations, inputs, sweep, seed
        )
    if sweep is None:
        return check.run(inputs)
    report = check.run_configurations(inputs) if "triton" in sys.modules else None
    if report is None or not report.configuration:
        raise InputError("a sweep needs inputs to be a function of sizes, or an autotuned kernel")
    return report


def _signature_of(
    model: Callable[Arguments, Report],
) -> Callable[[Callable[..., Report]], Callable[Arguments, Report]]:
    """Editors and type checkers read the annotation, and `help()` reads `__signature__`."""

    def decorate(function: Callable[..., Report]) -> Callable[Arguments, Report]:
        vars(function)["__signature__"] = inspect.signature(model)
        return function

    return decorate


@_signature_of(gradcheck)
def assert_gradients(*args: Any, **options: Any) -> Report:
    """`gradcheck`, which raises an AssertionError with the report unless that is a pass."""
    __tracebackhide__ = True  # pytest leaves this frame out
    failure: Exception
    try:
        if report := gradcheck(*args, **options):
            return report
        failure = AssertionError(str(report))
    except UserCodeError as error:
        failure = AssertionError(f"{error}\n{error.user_traceback()}")
    except InputError as error:
        failure = InputError(*error.problems)
    raise failure
