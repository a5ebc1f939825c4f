"""Training shuffles and cuts examples, and never time or features."""

import numpy as np
import pytest
from support import document, op, write_json

STEPS, COUNT = 5, 12
RNG = np.random.default_rng(0)
X, TARGET = RNG.normal(size=(COUNT, STEPS, 2)), RNG.normal(size=(COUNT, 2))
FIRST, U = RNG.normal(size=(COUNT, 2)), np.array([[0.5, -0.25], [0.75, 0.5]])
TRAIN = "paddle-run net.json --train --kernels plain --dtype float64 --feed data.npz --json"
CELL = [op("mul", "before u", "m"), op("add_two", "m x", "s"), op("tanh", "s", "h")]
STEP = {"inputs": ["x"], "memories": [["before", "h"]], "parameters": ["u"], "outputs": ["h"]}
SQUARE = [op("elementwise_mul", "e e", "square"), op("mean", "square", "loss")]


def rnn(x, memory, *, time_major, target=None, u=None, **more):
    slots = {"X": "x" if time_major else "xs", "InitialMemory": "first", "Parameter": "u"}
    ops = [
        *([] if time_major else [op("transpose", "x", "xs", axes=[1, 0, 2])]),
        op("recurrent", slots, "hs", step_net=STEP | {"ops": CELL}),
        op("reduce_sum", "hs", "total", axes=[0]),
        op("elementwise_sub", "total target", "e") if target else op("scale", "total", "e"),
    ]
    variables = {"x": x, "first": memory, "u": (u or {"value": U.tolist()}) | {"parameter": True}}
    variables |= {"target": target} if target else {}
    write_json("net.json", document(variables, ops + SQUARE, loss="loss"))
    np.savez("data.npz", x=X.swapaxes(0, 1) if time_major else X, target=TARGET, **more)


def expected_loss(h, target=TARGET):
    total = 0
    for t in range(STEPS):
        h = np.tanh(h @ U + X[:, t])
        total += h
    return ((total - target) ** 2).mean()


def zeros(rows, **more):
    return {"shape": [rows, 2], "fill": 0, **more}


def assert_loss(cli, expected, batch=4):
    """Nothing is learnt, so any cut into examples gives the loss of them all."""
    report = cli(TRAIN, "--learning-rate=0", "--epochs=1", "--eval=data.npz", "--batch", batch).json
    assert (report["steps"], report["eval"]["examples"]) == (-(-COUNT // batch), COUNT)
    assert report["eval"]["loss"] == pytest.approx(expected, rel=1e-12)
    assert COUNT % batch or report["loss"] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("batch", [1, 4, 5])
@pytest.mark.parametrize(
    ("x", "time_major"),
    [([None, STEPS, 2], False), ([None, None, 2], False), ([STEPS, None, 2], True)],
)
def test_examples_are_cut_and_the_first_memory_follows(cli, x, time_major, batch):
    rnn(x, zeros(None), time_major=time_major, target=[None, 2])
    assert_loss(cli, expected_loss(np.zeros(2)), batch)


def test_a_first_memory_that_is_fed_goes_with_its_example(cli):
    rnn([STEPS, None, 2], zeros(None), time_major=True, target=[None, 2], first=FIRST)
    assert_loss(cli, expected_loss(FIRST))


@pytest.mark.parametrize("learnt", [False, True])
def test_a_fixed_batch_with_an_open_length(cli, learnt):
    rnn([4, None, 2], zeros(4, parameter=learnt), time_major=False)
    assert_loss(cli, expected_loss(np.zeros(2), 0))


def test_a_fill_that_is_fed_for_no_example_stays_whole(cli):
    variables = {"x": [None, 2], "weight": {"shape": [None], "fill": 1}}
    variables["u"] = {"value": U.tolist(), "parameter": True}
    ops = [op("mul", "x u", "y"), op("elementwise_mul", "y weight", "e"), *SQUARE]
    write_json("net.json", document(variables, ops, loss="loss"))
    np.savez("data.npz", x=TARGET)
    np.save("weight.npy", [2, 3])
    line = f"{TRAIN} --feed weight=weight.npy --eval data.npz --learning-rate 0 --batch 4"
    assert cli(line).json["eval"]["loss"] == pytest.approx(((TARGET @ U * [2, 3]) ** 2).mean())


def assert_unclear(cli, cause, *flags):
    outcome = cli(TRAIN, *flags)
    assert outcome.status == 2
    assert f"net.json: the axis of examples is unclear: {cause}" in outcome.err


@pytest.mark.parametrize("u", [None, zeros(2)], ids=["drawn", "zeros"])
@pytest.mark.parametrize("x", [[STEPS, COUNT, 2], [None, COUNT, 2], [None, None, 2]])
def test_time_is_not_taken_for_examples(cli, x, u):
    rnn(x, zeros(COUNT), time_major=True, u=u)
    assert_unclear(cli, "the loss changes with the order along axis 0 of 'x'", "--batch=1")


@pytest.mark.parametrize(
    ("x", "ops", "cause"),
    [
        ([2, 2], [op("mul", "u x", "e")], "the loss changes"),
        ([None, 2], [op("mul", "x u", "y"), op("cumsum", "y", "e", axis=0)], "the loss changes"),
        (
            [2, None],
            [op("mean", "u", "m"), op("elementwise_mul", "x m", "e")],
            "it could be axis 1",
        ),
    ],
    ids=["features", "running sum", "either"],
)
def test_nor_is_any_other_axis(cli, x, ops, cause):
    variables = {"x": x, "u": {"shape": [2, 2], "fill": 0.5, "parameter": True}}
    write_json("net.json", document(variables, ops + SQUARE, loss="loss"))
    np.savez("data.npz", x=U)
    assert_unclear(cli, cause)
