"""Checking a function at many sizes, with inputs from a factory."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....kernels.errors import InputError, UserCodeError, located, require, user_code
from ....kernels.spec import Shape
from ..options import Sweep
from ..report import Report, SweepTrial, Verdict
from ..sweep import drawn_shapes, swept
from . import trees

DEFAULT_COUNT = 10


def check_sizes(
    check: Callable[[Any], Report],
    factory: Callable[..., Any],
    sweep: Sweep | None,
    seed: int,
) -> Report:
    """The report on the first failure, made small if its sizes were drawn; else on the worst."""
    parameters = inspect.signature(factory).parameters
    needed = (p for p in parameters.values() if p.default is p.empty and p.name != "rng")
    names = [p.name for p in needed if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    require(names, "a factory of inputs takes sizes, as in: def inputs(rows, columns)")
    reports: dict[Shape, Report] = {}

    def report_on(sizes: Shape) -> Report:
        if sizes not in reports:
            given = dict(zip(names, sizes))
            rng = {"rng": np.random.default_rng([seed, *sizes])} if "rng" in parameters else {}
            place = f"with {SweepTrial(given, Verdict.FAIL)}"
            try:
                with located(place):
                    with user_code("the factory of inputs"):
                        inputs = factory(**given, **rng)
                    reports[sizes] = check(inputs)
            except UserCodeError as error:
                raise UserCodeError(f"{place}: {error}") from error.__cause__
        return reports[sizes]

    def fails(report: Report) -> bool:
        return report.verdict == Verdict.FAIL

    sweep = DEFAULT_COUNT if sweep is None else sweep
    plan = _drawn(sweep, len(names), seed) if isinstance(sweep, int) else _listed(sweep, names)
    require(plan, f"sweep must be at least 1, or a list of sizes, but is {sweep!r}")
    smaller = _smaller if isinstance(sweep, int) else lambda *_: ()
    *_, (shown, last) = swept(plan, report_on, fails, smaller)
    if not fails(last):
        shown = min(reports, key=lambda sizes: (bool(reports[sizes]), -math.prod(sizes)))
    order = sorted(reports, key=lambda sizes: sizes == shown)
    return replace(
        reports[shown],
        sweep=tuple(SweepTrial(dict(zip(names, sizes)), reports[sizes].verdict) for sizes in order),
        forward_calls=sum(report.forward_calls for report in reports.values()),
    )


def _drawn(count: int, axes: int, seed: int) -> list[Shape]:
    rng = np.random.default_rng([seed, 0x5E])
    unequal = tuple(range(2, 2 + axes))  # equal sizes would be kept equal
    draws = (drawn_shapes([unequal], rng)[0] for _ in range(20 * count))
    return list(dict.fromkeys(draws))[:count]


def _listed(sweep: Sequence[int | Sequence[int]], names: Sequence[str]) -> list[Shape]:
    plan = list(map(trees.spread, sweep))
    for sizes in plan:
        if len(sizes) != len(names):
            raise InputError(f"sweep: {list(sizes)} is not one size for each of {', '.join(names)}")
    return plan


def _smaller(sizes: Shape, _: Report) -> Iterator[Shape]:
    for axis, size in enumerate(sizes):
        for cut in sorted({1, 2, size // 2, size // 2 + 1, size - 1}):
            if 0 < cut < size:
                yield (*sizes[:axis], cut, *sizes[axis + 1 :])
