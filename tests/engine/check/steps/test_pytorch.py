"""Whole steps in PyTorch: each right loop passes, and each fault fails in its place."""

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
