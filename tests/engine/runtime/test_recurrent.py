import numpy as np
import pytest
from support import document, op

from paddle_netop.engine import InputError
from paddle_netop.engine.io.netfile import load_network, read_network, save_network
from paddle_netop.engine.runtime.runner import Run, Settings

STEPS = 4
VARIABLES = {"xs": [STEPS, 2, 5], "c": [2, 3], "h": [2, 3], "w": [5, 12], "u": [3, 12], "b": [12]}
TAIL = [op("elementwise_mul", "hs hs", "square"), op("mean", "square", "loss")]


def cell(x):
    return [
        op("fc", {"X": [x, "h"], "W": ["w", "u"], "b": "b"}, "gates"),
        op("lstm_unit", "gates c", "c_next h_next"),
    ]


def looped(reverse=False, no_grad=(), **changes):
    step = {
        "ops": cell("x"),
        "inputs": ["x"],
        "memories": [["c", "c_next"], ["h", "h_next"]],
        "parameters": ["w", "u", "b"],
        "outputs": ["h_next"],
    }
    inputs = {"X": "xs", "InitialMemory": ["c", "h"], "Parameter": ["w", "u", "b"]}
    loop = op("recurrent", inputs, "hs", step_net=step | changes, reverse=reverse)
    return read_network(document(VARIABLES, [loop, *TAIL], loss="loss", no_grad=no_grad), "loop")


def unrolled(reverse):
    ops = [op("split", "xs", [f"x{t}" for t in range(STEPS)], sections=[1] * STEPS)]
    for t in range(STEPS)[:: -1 if reverse else 1]:
        ops += [op("reshape", f"x{t}", "x", shape=[2, 5]), *cell("x")]
        ops += [op("scale", "c_next", "c"), op("scale", "h_next", "h")]
        ops.append(op("reshape", "h", f"h{t}", shape=[1, 2, 3]))
    ops.append(op("concat", [f"h{t}" for t in range(STEPS)], "hs"))
    return read_network(document(VARIABLES, ops + TAIL, loss="loss"), "unrolled")


def results(network):
    return Run(network, settings=Settings(dtype="float64")).step()


@pytest.mark.parametrize("no_grad", [[], ["xs", "c", "h", "w"]])
@pytest.mark.parametrize("reverse", [False, True])
def test_gradients_equal_those_of_the_unrolled_net(reverse, no_grad, tmp_path):
    expected, whole = (
        results(unrolled(reverse).with_backward()),
        looped(reverse, no_grad).with_backward(),
    )
    save_network(whole, tmp_path / "step.json")
    for actual in results(whole), results(load_network(tmp_path / "step.json")):
        assert set(actual) == {
            "loss",
            *(f"{name}@GRAD" for name in VARIABLES if name not in no_grad),
        }
        for name, value in actual.items():
            np.testing.assert_allclose(value, expected[name], rtol=0, atol=1e-14, err_msg=name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outputs": ["h_nxt"]}, "did you mean 'h_next'"),
        ({"parameters": ["w", "u"]}, "names 2 parameters, but the op has 3"),
        ({"memories": [["c", "gates"], ["h", "h_next"]]}, r"'gates' has shape \[2, 12\]"),
        ({"parameters": ["u", "w", "b"]}, r"step_net: ops\[0\] fc → mul"),
    ],
)
def test_a_wrong_step_net_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        results(looped(**changes))


@pytest.mark.parametrize("reverse", [False, True])
def test_sequences_of_different_lengths_each_run_on_their_own(reverse):
    step = {
        **{"inputs": ["x"], "memories": [["before", "h"]], "parameters": ["u"], "outputs": ["h"]},
        "ops": [op("mul", "before u", "p"), op("add_two", "p x", "s"), op("tanh", "s", "h")],
    }
    inputs = {"X": "x", "InitialMemory": "h0", "Parameter": "u"}
    offsets = [0, 3, 3, 4, 9]
    variables = {"x": {"shape": [9, 2], "offsets": offsets}, "h0": [4, 2], "u": [2, 2]}
    ops = [op("recurrent", inputs, "y", step_net=step, reverse=reverse)]
    run = Run(read_network(document(variables, ops), "net"), None, Settings(dtype="float64"), ["*"])
    values = run.step()
    assert run.offsets()["y@OFFSETS"].tolist() == offsets
    for h, start, stop in zip(values["h0"], offsets, offsets[1:]):
        for row in range(start, stop)[:: -1 if reverse else 1]:
            h = np.tanh(h @ values["u"] + values["x"][row])
            np.testing.assert_allclose(values["y"][row], h, 1e-12)
