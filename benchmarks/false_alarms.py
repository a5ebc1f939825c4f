"""Run `paddle-gradcheck op --all` over many seeds in one process, and list whatever is no pass.

The built-in gradients are right, so a failure here is a false alarm or a kernel's bug.

    python benchmarks/false_alarms.py --seeds 100
    python benchmarks/false_alarms.py --seeds 1 --sweep 20 --dtype float32
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator

from paddle_netop.engine.check.findings import Check
from paddle_netop.engine.check.operators.cases import check_case, sample_cases
from paddle_netop.engine.check.operators.draws import check_drawn
from paddle_netop.engine.check.operators.operator import Plan
from paddle_netop.engine.runtime.runner import Settings
from paddle_netop.kernels import registry


def all_checks(plan: Plan, sweep: int) -> Iterator[Check]:
    for declared in dict.fromkeys(registry.registered().values()):
        samples = sample_cases(declared)
        for case in samples:
            yield from check_case(case, plan)
        for checks in check_drawn(samples, sweep, plan):
            yield from checks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--sweep", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "float64"])
    options = parser.parse_args()

    counts: Counter[str] = Counter()
    for seed in range(options.seeds):
        plan = Plan(Settings(dtype=options.dtype, seed=seed), variants=True)
        for check in all_checks(plan, options.sweep):
            counts[check.verdict] += 1
            if check.verdict in ("fail", "inconclusive"):
                print(f"seed {seed}: {check.type}, {check.name} {dict(check.attrs)}")
                print(check.report, *check.broken, sep="\n", flush=True)
    print(", ".join(f"{count:,} {verdict}" for verdict, count in counts.items()))
    return int(counts["fail"] > 0)


if __name__ == "__main__":
    sys.exit(main())
