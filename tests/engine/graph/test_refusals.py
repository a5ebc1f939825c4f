"""A refusal names the variables, and its work grows as the input does."""

import difflib

import numpy as np
import pytest
from support import document, op

from paddle_netop.engine import InputError, create_op, run
from paddle_netop.engine.io.netfile import read_network
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run

SHAPES = {"left": (2, 3), "right": (4, 5), "odd": (7,)}
STEP = {"inputs": ["row"], "parameters": ["w"], "outputs": ["h"], "ops": [op("mul", "row w", "h")]}


@pytest.mark.parametrize(
    ("entry", "parts"),
    [
        (op("mul", "left right", "y"), ["X is 'left' [2, 3], Y is 'right' [4, 5]"]),
        (op("add_two", "left right", "y"), ["'left' [2, 3]", "'right' [4, 5]"]),
        (op("fc", {"X": "left", "W": "right"}, "y"), ["'left'", "'right'"]),
        (op("reshape", "odd", "y", shape=[2]), ["X is 'odd' [7]"]),
        (op("add", ["left"] * 50 + ["odd"] + ["left"] * 50, "y"), ["'odd' [7] and 99 more"]),
        (op("tanh_grad", "@EMPTY@ left odd", "dx"), ["Out is 'left'", "Out@GRAD is 'odd'"]),
        (
            op("recurrent", {"X": "left", "Parameter": "right"}, "y", step_net=STEP),
            ["X is 'row' [3]", "Parameter is 'right'"],
        ),
    ],
)
def test_a_shape_error_names_the_variables(entry, parts):
    with pytest.raises(InputError) as raised:
        run(create_op(entry), {name: np.ones(shape) for name, shape in SHAPES.items()})
    assert all(part in str(raised.value) for part in [entry["type"], *parts]), raised.value


def network(names, ops=(), **rest):
    content = document({name: [1] for name in names}, ops or [op("add", names, "y")], **rest)
    return read_network(content, "net")


def reading(wrong):
    return [op("tanh", [name], f"y{k}") for k, name in enumerate(wrong)]


REFUSALS = {
    "feed": lambda names, wrong: Run(network(names), {k: Fed(np.ones(1)) for k in wrong}),
    "named feed": lambda names, wrong: Run(
        network(names), {k: Fed(np.ones(1), by_name=True) for k in wrong}
    ),
    "no_grad": lambda names, wrong: network(names, no_grad=wrong),
    "inputs": lambda names, wrong: network(names, reading(wrong)),
    "scope": lambda names, wrong: run(
        create_op({"type": "net", "ops": reading(wrong)}), dict.fromkeys(names, np.ones(1))
    ),
}


@pytest.mark.parametrize("slip", ["module.{}", "{}_"])
@pytest.mark.parametrize("kind", REFUSALS)
def test_many_slips_among_many_names(kind, slip, monkeypatch):
    compared, search = [], difflib.get_close_matches

    def counting(name, candidates, *rest):
        compared.append(len(candidates))
        return search(name, candidates, *rest)

    monkeypatch.setattr(difflib, "get_close_matches", counting)
    names = [f"encoder.layer.{k}.weight" for k in range(300)]
    with pytest.raises(InputError) as raised:
        REFUSALS[kind](names, [slip.format(name) for name in names])
    assert sum(compared) < 20 * len(names)
    for name, problem in zip(names, raised.value.problems, strict=True):
        assert problem.endswith(f"did you mean {name!r}?")


def test_one_slip_is_found_among_many_tensors_that_are_not_used():
    names = [f"block{k}.weight" for k in range(300)]
    feed = {
        name: Fed(np.ones(1)) for name in [*(f"optimizer/{k}" for k in range(300)), "block7.wieght"]
    }
    with pytest.raises(InputError, match=r"did you mean 'block7\.weight'"):
        Run(network(names), feed)


def test_a_huge_name_is_compared_with_nothing(monkeypatch):
    monkeypatch.delattr(difflib, "get_close_matches")
    with pytest.raises(InputError, match="unknown variable"):
        network(["ab" * 50_000], no_grad=["ba" * 50_000])
