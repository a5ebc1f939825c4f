"""`pytest --paddle-gradcheck`. Every pytest run loads this file, so it imports nothing heavy."""

from __future__ import annotations  # an old pytest lacks the names of its types

import inspect
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import pytest

_NAME = "paddle-gradcheck"
_CHECKERS = (
    ("torch.autograd.gradcheck", "gradcheck", "pytorch"),
    ("torch.autograd.gradcheck", "gradgradcheck", "pytorch"),
    ("jax._src.public_test_util", "check_grads", "jax"),
)
"""Where each is defined, its name, and the module in `engine/check/suites` that answers it."""
_MAX_LISTED = 5
_is_answering = ContextVar("is_answering", default=False)
"""The original `gradgradcheck` calls `gradcheck`, which must then be the original too."""


class _TestResult(NamedTuple):
    """Of plain types, which xdist can send."""

    test: str
    verdict: str
    reason: str
    norm: float
    warnings: list[str]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup(_NAME)
    group.addoption(
        f"--{_NAME}",
        action="store_true",
        help="send PyTorch's gradcheck and gradgradcheck, and JAX's check_grads, to paddle-netop",
    )
    for unit, kind, default in ("calls", int, 100_000), ("seconds", float, 30.0):
        group.addoption(
            f"--{_NAME}-{unit}",
            type=kind,
            default=default,
            metavar="N",
            help=f"after this many {unit}, leave a check to the original (default: {default:g})",
        )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption(f"--{_NAME}"):
        from ..engine.check.budget import Budget
        from ..engine.check.options import Options
        from ..engine.check.patching import taken_over
        from ..engine.check.replay.kernels import kernels_on_the_cpu

        calls, seconds = (config.getoption(f"--{_NAME}-{unit}") for unit in ("calls", "seconds"))
        if not (calls > 0 and seconds > 0):
            raise pytest.UsageError(f"--{_NAME}-calls and --{_NAME}-seconds must be above 0")
        limits = Options(max_calls=calls, max_seconds=seconds)
        config.pluginmanager.register(run := _TestRun(partial(Budget, limits, 1)), f"{_NAME}-run")
        config.add_cleanup((stack := ExitStack()).close)
        stack.enter_context(kernels_on_the_cpu())
        for module, name, suite in _CHECKERS:
            stack.enter_context(taken_over(module, name, partial(run.answer, suite)))


class _TestRun:
    def __init__(self, new_budget: Callable[[], Any]) -> None:
        self.new_budget = new_budget
        self.records: list[_TestResult] = []

    def answer(self, suite: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _is_answering.get():
            return original(*args, **kwargs)
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        answers = import_module(f"..engine.check.suites.{suite}", __package__)
        with _is_answering_now():
            found = getattr(answers, original.__name__)(call.arguments, self.new_budget())
            self._record(found)
            if found.verdict == "inconclusive":
                return original(*args, **kwargs)
        if found.verdict == "pass":
            return answers.SUCCESS
        if call.arguments.get("raise_exception", True):
            raise answers.FAILURE(found.reason)
        return False

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[_NAME] = list(map(tuple, self.records))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        sent = getattr(node, "workeroutput", {}).get(_NAME, ())  # a worker may have crashed
        self.records += map(_TestResult._make, sent)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section(_NAME)
        for line in _summary(sorted(self.records), terminalreporter.verbosity > 0):
            terminalreporter.line(line)

    def _record(self, found: Any) -> None:
        test = os.environ.get("PYTEST_CURRENT_TEST", "collection").removesuffix(" (call)")
        reason = found.reason.partition("\n")[0].replace("gradient check: fail: ", "")
        self.records.append(
            _TestResult(test, str(found.verdict), reason, float(found.norm), list(found.warnings))
        )


@contextmanager
def _is_answering_now() -> Iterator[None]:
    token = _is_answering.set(True)
    try:
        yield
    finally:
        _is_answering.reset(token)


def _summary(records: list[_TestResult], verbose: bool) -> Iterator[str]:
    counts = Counter(record.verdict for record in records)
    yield (
        f"{len(records)} check{'s' * (len(records) != 1)}: {counts['pass']} passed, "
        f"{counts['fail']} failed, {counts['inconclusive']} inconclusive and left to the original"
    )
    passes = sorted((r for r in records if r.verdict == "pass" and r.norm), key=lambda r: -r.norm)
    lists = {
        "failed": [f"{r.test}: {r.reason}" for r in records if r.verdict == "fail"],
        "inconclusive": [f"{r.test}: {r.reason}" for r in records if r.verdict == "inconclusive"],
        "warnings": [f"{r.test}: {warning}" for r in records for warning in r.warnings],
        "coarsest passes, by resolution in norm": [
            f"{f'{r.norm:.1e}' if r.norm < math.inf else 'none':7} {r.test}"
            for r in passes[:_MAX_LISTED]
        ],
    }
    for title, lines in lists.items():
        distinct = list(dict.fromkeys(lines))
        shown = distinct if verbose else distinct[:_MAX_LISTED]
        yield from [f"{title}:", *(f"  {line}" for line in shown)] if shown else []
        if rest := len(distinct) - len(shown):
            yield f"  and {rest} more, which -v lists"
