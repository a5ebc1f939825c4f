"""A mask is no false alarm, and a NaN is traced to the op that made it."""

import numpy as np
import pytest
from support import document, op, write_json

LOWEST = float(np.finfo("f4").min)
MASKED = [op("where", "keep s ninf", "m") | {"name": "mask"}, op("softmax", "m", "p")]
VARIABLES = {
    "s": [2, 2],
    "keep": {"value": [[1, 0], [1, 1]], "dtype": "int64"},
    "ninf": {"value": ["-inf"]},
    "rows": {"value": [[1], [0]]},
}


def net(*ops):
    return write_json("net.json", document(VARIABLES, list(ops), no_grad=["ninf", "rows"]))


def verdicts(report):
    return {check["name"]: check["verdict"] for check in report["checks"]}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "bias", [[[0, "-inf"], [0, 0]], [[0, LOWEST], [0, 0]], [[0, LOWEST], [LOWEST, LOWEST]]]
)
def test_a_mask_is_no_false_alarm(bias, dtype, cli):
    ops = [op("elementwise_add", "s bias", "m"), op("softmax", "m", "p")]
    write_json("net.json", document({"s": [2, 2], "bias": {"value": bias}}, ops))
    outcome = cli(f"paddle-gradcheck net net.json --no-grad 'bi*' --dtype {dtype}")
    assert outcome.status == 0
    assert ("all masked" in outcome.out) == (bias[1][0] == LOWEST)


def test_an_infinite_slope_is_blamed_and_not_the_mask_before_it(cli):
    net(
        *MASKED,
        op("elementwise_mul", "p rows", "h"),
        op("elementwise_mul", "h h", "square"),
        op("sqrt", "square", "size") | {"name": "culprit"},
    )
    outcome = cli("paddle-run net.json --backward --json")
    assert "from an infinity that ops[4] sqrt_grad 'culprit' made" in outcome.err
    assert outcome.json["non_finite"]["infinity"]["name"] == "culprit"
    found = verdicts(cli("paddle-gradcheck net net.json --json").json)
    assert [name for name, verdict in found.items() if verdict == "fail"] == ["culprit"]
    assert "sqrt_grad 'culprit'" in cli("paddle-gradcheck net net.json --only end-to-end").out


@pytest.mark.parametrize("only", ["", "--only tanh", "--only end-to-end"])
def test_no_check_passes_over_a_nan(only, cli):
    net(op("log", "s", "y") | {"name": "maker"}, op("tanh", "y", "z"))
    np.savez("feed.npz", s=[[1.0, -1], [2, 3]])
    line = f"paddle-gradcheck net net.json --feed feed.npz {only}"
    outcome = cli(f"{line} --json")
    assert outcome.status == 3
    assert {check["nan"]["name"] for check in outcome.json["checks"]} == {"maker"}
    assert "log 'maker': made the first NaN" in cli(line).out


def test_a_row_with_no_key_is_traced_to_the_mask(cli):
    net(*MASKED)
    np.savez("feed.npz", keep=[[0, 0], [1, 1]])
    note = cli("paddle-run net.json --feed feed.npz").err
    assert "softmax: made the first NaN, in 'p', from an infinity in the input 'ninf'" in note
