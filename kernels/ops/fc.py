"""The fully connected layer, as a net of simpler operators."""

from typing import Any, Literal

from .. import Sample, Slot, composite, require
from ..registry import standard_name


@composite(
    [Slot("X", variadic=True), Slot("W", variadic=True), Slot("b", optional=True)],
    samples=[
        Sample([(3, 4)], [(4, 5)], (5,), activation="sigmoid"),
        Sample([(1, 4)], [(4, 5)]),
        Sample([(3, 4), (3, 2)], [(4, 5), (2, 5)], (5,), activation="softmax"),
    ],
)
def fc(
    xs: list[str],
    ws: list[str],
    b: str | None,
    out: str,
    *,
    activation: Literal["identity", "sigmoid", "tanh", "relu", "softmax"] = "identity",
) -> list[dict[str, Any]]:
    """Out = activation(X[0] @ W[0] + X[1] @ W[1] + … + b)."""
    require(len(xs) == len(ws), f"each X needs a W, but there are {len(xs)} X and {len(ws)} W")
    ops: list[dict[str, Any]] = []

    def append(kind: str, inputs: list[str], suffix: str) -> str:
        ops.append({"type": standard_name(kind), "inputs": inputs, "outputs": [f"{out}@{suffix}"]})
        return f"{out}@{suffix}"

    products = [append("mul", [x, w], f"mul{i}") for i, (x, w) in enumerate(zip(xs, ws))]
    value = append("add", products, "sum") if len(products) > 1 else products[0]
    if b is not None:
        value = append("rowwise_add", [value, b], "biased")
    if activation != "identity":
        append(activation, [value], activation)
    ops[-1]["outputs"] = [out]
    return ops
