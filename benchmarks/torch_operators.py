"""Score the checker on PyTorch's own operator samples, as they are and with the derivative 2% off.

    python benchmarks/torch_operators.py --mode second

Each operator in `op_db` is tried on one sample, drawn from those whose derivative is finite and not
zero. An operator is left out of a mode if PyTorch's own test of that mode skips it or expects it
to fail. `torch.autograd.gradcheck` in fast mode gets the same two questions. An operator that
fails as it is shows a false alarm or a fault in PyTorch, and has to be looked into.
"""

import argparse
import random
import sys
import warnings
from collections import Counter
from fnmatch import fnmatch
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import DecorateInfo, op_db
from torch.utils import _pytree as pytree

from paddle_netop.engine import InputError, gradcheck
from paddle_netop.kernels.errors import UserCodeError

SLIP = 1.02
MODES = {
    "reverse": (torch.float64, "supports_autograd", "test_fn_grad"),
    "forward": (torch.float64, "supports_forward_ad", "test_forward_mode_AD"),
    "second": (torch.float64, "supports_gradgrad", "test_fn_gradgrad"),
    "complex": (torch.complex128, "supports_autograd", "test_fn_grad"),
}
"""The type, the operator's flag for the mode, and PyTorch's test of it."""


class Slipped(torch.autograd.Function):
    """The identity, with a wrong derivative."""

    forward = staticmethod(lambda _, x: x.clone())
    backward = jvp = staticmethod(lambda _, d: SLIP * d)


class SlippedInBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, dy: Slipped.apply(dy))


def is_moving(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def is_tested(op, mode):
    dtype, flag, test = MODES[mode]
    if not (op.supports_autograd and getattr(op, flag)):
        return False
    return dtype in op.supported_backward_dtypes("cpu") and not any(
        skip.is_active(skip.cls_name, test, "cpu", dtype, {})
        for skip in op.skips
        if isinstance(skip, DecorateInfo)
        and skip.cls_name in (None, "TestBwdGradients", "TestFwdGradients")
    )


def as_function(op, sample):
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [k for k, leaf in enumerate(leaves) if is_moving(leaf)]

    def function(*tensors):
        given = dict(zip(places, tensors))
        first, args, kwargs = structure.unflatten(given.get(k, x) for k, x in enumerate(leaves))
        result = op.gradcheck_wrapper(op.op, first, *args, **kwargs)
        outputs = pytree.tree_leaves(sample.output_process_fn_grad(result))
        return tuple(y for y in outputs if isinstance(y, torch.Tensor))

    return function, [leaves[k].detach().requires_grad_() for k in places]


def has_derivative(function, inputs):
    outputs = list(filter(is_moving, function(*inputs)))
    if not outputs or any(x.layout != torch.strided for x in (*inputs, *outputs)):
        return False
    dys = list(map(torch.randn_like, outputs))
    found = torch.autograd.grad(outputs, inputs, dys, materialize_grads=True)
    is_finite = all(x.isfinite().all() for x in (*outputs, *found))
    return is_finite and any((x.to_dense().abs() > 1e-9).any() for x in found)


def drawn_case(op, mode, seed):
    samples = list(op.sample_inputs("cpu", MODES[mode][0], requires_grad=True))
    random.Random(seed).shuffle(samples)
    cases = (as_function(op, sample) for sample in samples)
    return next((case for case in cases if has_derivative(*case)), None)


def slipped(function, mode):
    if mode == "second":
        return lambda *inputs: function(*map(SlippedInBackward.apply, inputs))
    return lambda *inputs: function(*map(Slipped.apply, inputs))


def ours(function, inputs, mode, seed):
    try:
        modes = ["reverse" if mode == "complex" else mode]
        report = gradcheck(function, inputs, seed=seed, modes=modes)
    except (InputError, UserCodeError) as error:
        return "error", str(error).partition("\n")[0]
    return report.verdict, report.cause or report.reason


def theirs(function, inputs, mode, _seed):
    check = torch.autograd.gradgradcheck if mode == "second" else torch.autograd.gradcheck
    if mode == "forward":
        check = partial(check, check_forward_ad=True, check_backward_ad=False)
    try:
        passed = check(function, inputs, fast_mode=True, raise_exception=False, nondet_tol=1e-12)
    except Exception as error:
        return "error", str(error)
    return "pass" if passed else "fail", ""


def outcome(check, function, inputs, mode, seed):
    right, why_not = check(function, inputs, mode, seed)
    wrong, why = check(slipped(function, mode), inputs, mode, seed)
    if right == "fail" or wrong == "pass":
        return "FAILS AS IT IS" if right == "fail" else "MISS", why_not
    is_decided = (right, wrong) == ("pass", "fail")
    return "both right" if is_decided else "undecided", why_not or why


def score(mode, seed, only):
    totals = {ours: Counter(), theirs: Counter()}
    for op in op_db:
        torch.manual_seed(seed)
        is_wanted = fnmatch(op.full_name, only) and is_tested(op, mode)
        if is_wanted and (case := drawn_case(op, mode, seed)):
            for check, counts in totals.items():
                result, why = outcome(check, *case, mode, seed)
                counts[result] += 1
                if check is ours and result != "both right":
                    print(f"{result}: {op.full_name}, {mode}. {why}", flush=True)
    for name, counts in zip(["paddle-netop", "PyTorch, fast mode"], totals.values()):
        share = counts["both right"] / max(counts.total(), 1)
        print(f"{mode}, {name}: {share:.1%} of {counts.total()}; {dict(counts)}", flush=True)
    return totals[ours]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mode", action="append", choices=MODES, help="by default, all")
    parser.add_argument("--seed", type=int, default=0, help="of the samples and the probes")
    parser.add_argument("--only", default="*", metavar="GLOB", help="operators to run")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    totals = [score(mode, args.seed, args.only) for mode in args.mode or MODES]
    sys.exit(any(result.isupper() for counts in totals for result in counts))


if __name__ == "__main__":
    main()
