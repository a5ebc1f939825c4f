"""Score the checker on framework functions whose derivatives are known to be right or wrong.

    python benchmarks/framework_verdicts.py cases.py --seeds 5

A cases file defines `CASES`, a dict from a name to a function that returns whether the derivative
is right, the forward, its inputs and the options for `gradcheck`.
"""

import argparse
import runpy
import sys
from collections import Counter
from fnmatch import fnmatch

from paddle_netop.engine import InputError, gradcheck
from paddle_netop.kernels.errors import UserCodeError

OUTCOMES = {
    (True, "pass"): "right passed",
    (True, "fail"): "FALSE ALARM",
    (False, "pass"): "MISS",
    (False, "fail"): "wrong caught",
}


def outcome(build, seed):
    correct, forward, inputs, options = build()
    try:
        report = gradcheck(forward, inputs, seed=seed, **options)
    except (InputError, UserCodeError) as error:
        return "NO VERDICT", str(error)
    return OUTCOMES.get((correct, report.verdict), "NO VERDICT"), report.cause or report.reason


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", help="a Python file that defines CASES")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="*", metavar="GLOB", help="case names to run")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every cause")
    args = parser.parse_args()
    totals = Counter()
    for name, build in runpy.run_path(args.cases)["CASES"].items():
        for seed in range(args.seeds if fnmatch(name, args.only) else 0):
            result, cause = outcome(build, seed)
            totals[result] += 1
            if result.isupper() or args.verbose:
                print(f"{result}: {name}, seed {seed}. {cause}", flush=True)
    for result, number in totals.most_common():
        print(f"{result:>14}: {number:5}")
    sys.exit(any(map(str.isupper, totals)))


if __name__ == "__main__":
    main()
