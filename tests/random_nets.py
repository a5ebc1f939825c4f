"""Seeded random networks, and a plain interpreter that serves as their oracle."""

import numpy as np
from support import document, op

SIZE = 3
FORMULAS = {
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "scale": lambda x: x,
    "transpose": np.transpose,
    "mul": np.matmul,
    "add_two": np.add,
    "elementwise_mul": np.multiply,
    "add": lambda *xs: sum(xs),
    "rowwise_add": np.add,
    "fc": lambda x, w, b: np.tanh(x @ w + b),
    "concat": lambda *xs: np.concatenate(xs),
    "split": lambda x: np.split(x, 2),
    "mean": lambda x: x.mean().reshape(1),
}


def random_document(seed):
    """Square matrices throughout, with nesting, sharing, overwriting and unused outputs."""
    rng = np.random.default_rng(seed)
    names = ["x", "y", "w"]

    def read(count):
        return [names[-1], *map(str, rng.choice(names, count - 1))][:: rng.choice([1, -1])]

    def write():
        name = str(rng.choice(names)) if rng.random() < 0.3 else f"v{len(names)}"
        names.append(name)
        return name

    def draw(depth):
        kind = str(rng.choice([*FORMULAS][:-2] + ["net"] * 3 * (depth < 3)))
        if kind == "net":
            return [{"type": "net", "ops": draw_many(rng.integers(0, 4), depth + 1)}]
        if kind == "concat":
            inputs, first, second = read(2), f"v{len(names)}", f"u{len(names)}"
            names.extend([second, first])
            return [
                op(kind, inputs, "both"),
                op("split", "both", [first, second], sections=[SIZE] * 2),
            ]
        if kind == "fc":
            inputs = dict(zip(["X", "W", "b"], [*read(2), "b"]))
            return [op(kind, inputs, [write()], activation="tanh")]
        count = {"mul": 2, "add_two": 2, "elementwise_mul": 2, "add": rng.integers(1, 5)}.get(
            kind, 1
        )
        return [op(kind, read(count) + ["b"] * (kind == "rowwise_add"), [write()])]

    def draw_many(count, depth):
        return [entry for _ in range(count) for entry in draw(depth)]

    ops = [*draw_many(rng.integers(3, 9), 0)]
    ops += [op("add", read(3), "total"), op("mean", "total", "loss")]
    matrix = {"shape": [SIZE, SIZE], "range": [-0.7, 0.7]}
    no_grad = sorted({name for name in names if rng.random() < 0.1})
    return document(
        {"x": matrix, "y": matrix, "w": matrix, "b": [SIZE]}, ops, loss="loss", no_grad=no_grad
    )


def interpret(content, values, held=None):
    """The loss, and each value that a `no_grad` name took. `held` ones take their places."""
    scope, frozen = {}, []

    def assign(name, value):
        if name in content["no_grad"]:
            value = value if held is None else held[len(frozen)]
            frozen.append(value)
        scope[name] = value

    def execute(entry):
        if entry["type"] == "net":
            for child in entry["ops"]:
                execute(child)
            return
        inputs = entry["inputs"].values() if isinstance(entry["inputs"], dict) else entry["inputs"]
        result = FORMULAS[entry["type"]](*(scope[name] for name in inputs))
        for name, value in zip(entry["outputs"], result if isinstance(result, list) else [result]):
            assign(name, value)

    for name, value in values.items():
        assign(name, value)
    execute({"type": "net", "ops": content["ops"]})
    return scope["loss"][0], frozen
