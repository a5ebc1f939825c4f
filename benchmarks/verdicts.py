"""Score the checker on functions whose gradients are known to be right or wrong.

    python benchmarks/verdicts.py tests/gradient_cases.py --seeds 20
    python benchmarks/verdicts.py --cost

A cases file defines `load(seed)`, which yields objects with `name` (ending in ":right" or
":wrong", the right one first), `correct`, `forward`, `backward` and `inputs`.
"""

import argparse
import runpy
import sys
import tracemalloc
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

from paddle_netop.engine import gradcheck


def witness_differs(witness, wrong, right):
    """Whether the two backwards differ at one of the witness's elements."""
    with np.errstate(all="ignore"):
        outputs = wrong.forward(*wrong.inputs)
    outputs = [np.asarray(y) for y in (outputs if isinstance(outputs, tuple) else [outputs])]
    rng = np.random.default_rng(0)
    dys = [rng.uniform(0.5, 1.5, y.shape).astype(y.dtype) for y in outputs]
    wide = [x.astype("d") if x.dtype.kind == "f" else x for x in wrong.inputs]
    for inputs in wide, wrong.inputs:  # a fault may show in one type only
        with np.errstate(all="ignore"):
            a, b = (
                case.backward(*inputs, *(dy.copy() for dy in dys))[witness.input]
                for case in (wrong, right)
            )
        if any(a[index] != b[index] for index in witness.indices):
            return True
    return False


def outcome(report, case, right):
    if report.verdict == "inconclusive":
        return "inconclusive"
    if case.correct:
        return "right passed" if report else "FALSE ALARM"
    if report:
        return "MISS"
    found = report.witness is None or witness_differs(report.witness, case, right)
    return "wrong caught" if found else "BAD WITNESS"


def score(path, seeds, pattern, largest):
    sys.path.insert(0, str(Path(path).parent))
    load = runpy.run_path(path)["load"]
    totals, most_calls = Counter(), Counter()
    for seed in seeds:
        for case in load(seed):
            if case.correct:
                right = case
            if not fnmatch(case.name, pattern) or max(x.size for x in case.inputs) > largest:
                continue
            report = gradcheck(case.forward, case.inputs, case.backward, seed)
            result = outcome(report, case, right)
            totals[result] += 1
            calls = max(entry.forward_calls for entry in report.inputs)
            most_calls[result] = max(most_calls[result], calls)
            if result not in ("right passed", "wrong caught"):
                print(f"{result}: {case.name}, seed {seed}. {report.reason}", flush=True)
    for result, number in totals.most_common():
        print(f"{result:>14}: {number:5}   at most {most_calls[result]} calls for one input")
    return not any(result.isupper() for result in totals)


def cost():
    """Forward calls and peak memory for tanh, right and with one element 1% off."""

    def right(x, dy):
        return (dy * (1 - np.tanh(x) ** 2),)

    def wrong(x, dy):
        (dx,) = right(x, dy)
        dx[2 * x.size // 3] *= 1.01
        return (dx,)

    for size, backward in [(10**3, right), (10**6, right), (10**7, right), (10**6, wrong)]:
        x = np.random.default_rng(0).normal(size=size)
        tracemalloc.start()
        report = gradcheck(np.tanh, [x], backward)
        memory = tracemalloc.get_traced_memory()[1] / (2 * x.nbytes)
        tracemalloc.stop()
        print(
            f"{size:>10,} elements: {report.verdict}, {report.forward_calls} forward calls, "
            f"peak memory {memory:.1f} times the input and output"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="?", help="a Python file that defines load(seed)")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="*", metavar="GLOB", help="case names to run")
    parser.add_argument("--largest", type=float, default=np.inf, help="skip larger inputs")
    parser.add_argument("--cost", action="store_true", help="count calls and memory by size")
    args = parser.parse_args()
    if not args.cases and not args.cost:
        parser.error("give a cases file, or --cost")
    if args.cost:
        cost()
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    if args.cases and not score(args.cases, seeds, args.only, args.largest):
        sys.exit(1)


if __name__ == "__main__":
    main()
