"""Test the stated resolution: plant faults of 5 times `norm` in right gradients, and count passes.

    python benchmarks/planted_faults.py tests/gradient_cases.py --seeds 2

Each fault lies in one part of one input's gradient, and has one of three forms. It is linear in
dy, as a real mistake is, and is sized for the dy that the checker starts with.
"""

import argparse
import math
import runpy
import sys
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

from paddle_netop.engine import gradcheck

MULTIPLE = 5
SHARE = 16


def parts(x, gradient, rng):
    """Masks of a sixteenth of the elements, of one channel and of one element."""
    places, size = np.arange(x.size), math.ceil(x.size / SHARE)
    by_input, by_gradient = (np.argsort(abs(a.ravel()), kind="stable") for a in (x, gradient))
    columns = x.shape[-1] if x.ndim else 1
    chosen = {
        "position: first": places[:size],
        "position: last": places[-size:],
        "magnitude: smallest inputs": by_input[:size],
        "magnitude: largest inputs": by_input[-size:],
        "magnitude: smallest gradients": by_gradient[:size],
        "magnitude: largest gradients": by_gradient[-size:],
        "channel": places[rng.integers(columns) :: columns],
        "random: a sixteenth": rng.choice(places, size, replace=False),
        "random: one element": rng.choice(places, 1),
    }
    return {name: np.isin(places, part).reshape(x.shape) for name, part in chosen.items()}


def error_in(part, rng):
    """A function from the right gradient and dy to an error within `part`."""
    signs = rng.choice([-1.0, 1.0], part.shape)
    forms = [
        lambda gradient, dy: part * gradient,
        lambda gradient, dy: part * signs * gradient,
        lambda gradient, dy: part * signs * np.resize(dy, part.shape),
    ]
    return forms[rng.integers(len(forms))], forms[-1]


def finite(array):
    return np.nan_to_num(np.asarray(array, "d"), nan=0, posinf=0, neginf=0)


def planted(case, position, error, scale):
    def backward(*arguments):
        dy = finite(arguments[len(case.inputs)])
        gradients = list(case.backward(*arguments))
        right = gradients[position]
        gradients[position] = (right + scale * error(finite(right), dy)).astype(right.dtype)
        return tuple(gradients)

    return backward


def trials(case, position, seed):
    """Each part's name and the verdict with a fault there; nothing if no norm is stated."""
    seen = []

    def recording(*arguments):
        seen.append(seen[0] if seen else [a.copy() for a in arguments])
        return case.backward(*arguments)

    options = {"wrt": position, "contracts": False}
    report = gradcheck(case.forward, case.inputs, recording, seed, **options)
    resolution = report and report.inputs[0].resolution
    if not resolution or resolution.norm == math.inf:
        return
    x, dy = case.inputs[position], finite(seen[0][len(case.inputs)])
    case.forward(*case.inputs)
    gradient = finite(case.backward(*seen[0])[position])
    is_number = abs(x) < np.finfo(x.dtype).max / 2  # the report lists the others as never moved
    size = MULTIPLE * resolution.norm * np.linalg.norm(gradient)
    rng = np.random.default_rng([seed, position, *case.name.encode()])
    for name, part in parts(x, gradient, rng).items():
        for error in error_in(part & is_number, rng):
            if length := np.linalg.norm(error(gradient, dy)):
                backward = planted(case, position, error, size / length)
                yield name, gradcheck(case.forward, case.inputs, backward, seed, **options).verdict
                break


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", help="Python files that define load(seed)")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="*", metavar="GLOB", help="case names to run")
    parser.add_argument("--largest", type=float, default=np.inf, help="skip larger inputs")
    args = parser.parse_args()
    verdicts, unstated = {}, 0
    for path in args.cases:
        sys.path.insert(0, str(Path(path).parent))
        load = runpy.run_path(path)["load"]
        for seed in range(args.first_seed, args.first_seed + args.seeds):
            for case in load(seed):
                is_wanted = fnmatch(case.name, args.only) and case.correct
                if not is_wanted or max(x.size for x in case.inputs) > args.largest:
                    continue
                for position in (k for k, x in enumerate(case.inputs) if x.dtype.kind == "f"):
                    results = list(trials(case, position, seed))
                    unstated += not results
                    for name, verdict in results:
                        verdicts.setdefault(name, Counter())[verdict] += 1
                        if verdict == "pass":
                            print(
                                f"passed: {case.name} {position}, seed {seed}, {name}", flush=True
                            )
    total = sum(verdicts.values(), Counter())
    for name, counts in [*verdicts.items(), ("all", total)]:
        print(f"{name:>30}: " + ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common()))
    print(f"{total['pass'] / total.total():.1%} passed; {unstated} inputs had no stated norm")


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
