"""LSTM, GRU and RNN against ONNX's equations, written as a loop over each sequence."""

import numpy as np
import pytest
from onnx_import.models import model, run, saved

STEPS, BATCH, INPUTS, WIDTH = 4, 3, 2, 5
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
LENGTHS = np.array([2, 4, 1], np.int32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(kind, x, h, c, w, r, b, linear_before_reset):
    wb, rb = np.split(b, 2)
    given, recalled = (np.split(v, GATES[kind]) for v in (w @ x + wb, r @ h + rb))
    sums = np.add(given, recalled)
    if kind == "RNN":
        return np.tanh(sums[0]), c
    if kind == "LSTM":
        c = sigmoid(sums[2]) * c + sigmoid(sums[0]) * np.tanh(sums[3])
        return sigmoid(sums[1]) * np.tanh(c), c
    z, reset = sigmoid(sums[:2])
    held = reset * recalled[2] if linear_before_reset else (r @ (reset * h) + rb)[2 * WIDTH :]
    return (1 - z) * np.tanh(given[2] + held) + z * h, c


@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("kind", "late"), [("LSTM", 0), ("GRU", 1), ("GRU", 0), ("RNN", 0)])
def test_values_and_gradients(kind, late, direction, has_lengths, tmp_path, cli):
    ways = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]
    rng, rows, states = np.random.default_rng(0), GATES[kind] * WIDTH, (len(ways), BATCH, WIDTH)
    shapes = {"w": (rows, INPUTS), "r": (rows, WIDTH), "b": (2 * rows,), "h0": states[1:]}
    values = {
        k: rng.normal(size=(len(ways), *s)) / 2 for k, s in (shapes | {"c0": states[1:]}).items()
    }
    is_lstm, x = kind == "LSTM", rng.normal(size=(STEPS, BATCH, INPUTS))
    text = f"""layer (double[{STEPS}, {BATCH}, {INPUTS}] x) => (y, h{", c" * is_lstm}) {{
        y, h{", c" * is_lstm} = {kind} <hidden_size = {WIDTH}, direction = "{direction}"
            {", linear_before_reset = 1" * late}>
            (x, w, r, b, {"lengths" if has_lengths else '""'}, h0{", c0" * is_lstm})
    }}"""
    path = saved(model(text, **values, lengths=LENGTHS), tmp_path)

    expected = {"y": np.zeros((STEPS, *states)), "h": np.zeros(states), "c": np.zeros(states)}
    for k, n in np.ndindex(states[:2]):
        h, c = values["h0"][k, n], values["c0"][k, n]
        for t in range(LENGTHS[n] if has_lengths else STEPS)[:: ways[k]]:
            h, c = step(kind, x[t, n], h, c, *(values[name][k] for name in "wrb"), late)
            expected["y"][t, k, n] = h
        expected["h"][k, n], expected["c"][k, n] = h, c
    for kernels in "plain", "fast":
        results = run(path, {"x": x}, kernels=kernels)
        assert results.keys() == {"y", "h", *["c"] * is_lstm}
        for name, found in results.items():
            np.testing.assert_allclose(found, expected[name], 1e-12, 1e-14)
    if direction == "bidirectional":
        assert cli("paddle-gradcheck net --only end-to-end --kernels fast", path).status == 0
