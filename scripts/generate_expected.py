"""Writes the loss and gradients that PyTorch gives the nets in tests/data/pytorch_nets.

    .venv/bin/python scripts/generate_expected.py [NET.json ...]

NAME.json and NAME.feed.npz give NAME.expected.npz. A net without a feed gets a seeded one first.
The values judge paddle_netop, so nothing here imports it: the operators follow docs/operators.md,
and autograd differentiates them in float64. An operator or attribute missing here raises.
"""

import argparse
import itertools
import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

NETS = Path(__file__).parents[1] / "tests" / "data" / "pytorch_nets"
ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "softmax": lambda x: x.softmax(-1),
    "tanh": torch.tanh,
}


def mul(x, y):
    return x.flatten(1) @ y


def fc(*inputs, activation="identity"):
    count = len(inputs) // 2  # each X has its W, so an odd one out is the bias
    xs, weights, bias = inputs[:count], inputs[count : 2 * count], inputs[2 * count :]
    return ACTIVATIONS[activation](sum(map(mul, xs, weights)) + sum(bias))


def prelu(x, alpha, *, mode="all"):
    if mode == "element":
        return torch.where(x > 0, x, alpha * x)
    return functional.prelu(x, alpha)


def conv2d(x, filters, bias=None, *, strides=1, paddings=0, dilations=1, groups=1):
    return functional.conv2d(x, filters, bias, strides, paddings, dilations, groups)


def pool2d(x, *, ksize, pool_type="max", strides=None, paddings=0):
    average = partial(functional.avg_pool2d, count_include_pad=False)
    pool = {"max": functional.max_pool2d, "average": average}[pool_type]
    return pool(x, ksize, strides or ksize, paddings)


def cross_map_normal(x, *, size=5, scale=1e-4, pow=0.75):
    # PyTorch divides the scale by the size, and an even window of its leans the other way.
    return functional.local_response_norm(x.flip(1), size, scale * size, pow).flip(1)


def context_projection(lengths, x, padding=None, *, context_start, context_length):
    before, after = max(0, -context_start), max(0, context_start + context_length - 1)
    if padding is None:
        padding = x.new_zeros(before + after, x.shape[1])
    windows = []
    for rows in x.split(lengths):
        padded = torch.cat([padding[:before], rows, padding[before:]])[before + context_start :]
        windows += [padded[t : t + context_length].flatten() for t in range(len(rows))]
    return torch.stack(windows)


def sequence_pool(lengths, x, *, pool_type="average"):
    pool = {
        "average": lambda rows: rows.mean(0),
        "first": lambda rows: rows[0],
        "last": lambda rows: rows[-1],
        "max": lambda rows: rows.max(0).values,
        "sum": lambda rows: rows.sum(0),
    }[pool_type]
    zeros = x.new_zeros(x.shape[1:])
    return torch.stack([pool(rows) if len(rows) else zeros for rows in x.split(lengths)])


def operators(lengths):
    """Each takes its inputs in the flat order. `lengths` are those of the feed's sequences."""
    return ACTIVATIONS | {
        "add": lambda *xs: sum(xs),
        "add_two": torch.add,
        "concat": lambda *xs, axis: torch.cat(xs, axis),
        "context_projection": partial(context_projection, lengths),
        "conv2d": conv2d,
        "cross_map_normal": cross_map_normal,
        "elementwise_mul": torch.mul,
        "fc": fc,
        "lookup_table": lambda table, ids: table[ids],
        "mean": lambda x: x.mean().reshape(1),
        "mul": mul,
        "onehot_cross_entropy": lambda p, label: -p.gather(1, label[:, None]).log(),
        "pool2d": pool2d,
        "prelu": prelu,
        "rowwise_add": torch.add,
        "sequence_pool": partial(sequence_pool, lengths),
        "softmax_with_cross_entropy": lambda x, label: -x.log_softmax(1).gather(1, label[:, None]),
        "split": lambda x, *, axis, sections: x.split(sections, axis),
    }


def leaves(ops):
    for op in ops:
        yield from leaves(op["ops"]) if op["type"] == "net" else [op]


def flat_names(arguments):
    """Named slots must be written in the order that the operator declares them."""
    slots = arguments.values() if isinstance(arguments, dict) else arguments
    return list(itertools.chain(*([slot] if isinstance(slot, str) else slot for slot in slots)))


def sequence_lengths(feed):
    found = {tuple(np.diff(feed[name]).tolist()) for name in feed if name.endswith("@OFFSETS")}
    if len(found) > 1:
        raise ValueError("all sequences in a feed must have the same offsets")
    return next(iter(found), None)


def expected_values(net, feed):
    """The loss, and the gradient of each float variable that it depends on and is not frozen."""
    frozen = set(net.get("no_grad", []))
    scope = {name: torch.tensor(feed[name]) for name in net["variables"]}
    floats = {name: value.double() for name, value in scope.items() if value.is_floating_point()}
    wanted = {name: value.requires_grad_() for name, value in floats.items() if name not in frozen}
    scope |= floats

    functions = operators(sequence_lengths(feed))
    for op in leaves(net["ops"]):
        attrs = {k: v for k, v in op.get("attrs", {}).items() if not k.endswith("put_format")}
        result = functions[op["type"]](*(scope[name] for name in flat_names(op["inputs"])), **attrs)
        results = result if isinstance(result, tuple) else [result]
        for name, value in zip(flat_names(op["outputs"]), results, strict=True):
            scope[name] = value.detach() if name in frozen else value

    loss = scope[net["loss"]]
    loss.sum().backward()
    gradients = {f"{k}@GRAD": v.grad.numpy() for k, v in wanted.items() if v.grad is not None}
    return {net["loss"]: loss.detach().numpy(), **gradients}


def drawn_value(variable, rng):
    dtype = np.int64 if variable.get("dtype") == "int64" else np.float64
    if "value" in variable:
        return np.array(variable["value"], dtype)
    shape = [size if size is not None else 4 for size in variable["shape"]]
    if "fill" in variable:
        return np.full(shape, variable["fill"], dtype)
    if "range" in variable:
        return (rng.integers if dtype is np.int64 else rng.uniform)(*variable["range"], shape)
    # Unscaled weights would saturate the activations, and leave gradients too small to tell.
    fan_in = math.prod(shape[1:] if len(shape) == 4 else shape[:1])
    return rng.normal(0, fan_in**-0.5 if variable.get("parameter") else 1, shape)


def drawn_feed(net, seed=0):
    rng, variables = np.random.default_rng(seed), net["variables"]
    offsets = {
        f"{k}@OFFSETS": np.array(v["offsets"]) for k, v in variables.items() if "offsets" in v
    }
    return {name: drawn_value(variable, rng) for name, variable in variables.items()} | offsets


def write_expected(path, seed=0):
    net, feed_path = json.loads(path.read_text(encoding="utf-8")), path.with_suffix(".feed.npz")
    if not feed_path.exists():
        np.savez(feed_path, **drawn_feed(net, seed))
    with np.load(feed_path) as feed:
        np.savez(path.with_suffix(".expected.npz"), **expected_values(net, feed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("nets", nargs="*", type=Path, metavar="NET.json", help="by default, all")
    parser.add_argument("--seed", type=int, default=0, help="of a feed that has to be drawn")
    arguments = parser.parse_args()
    for path in arguments.nets or sorted(NETS.glob("*.json")):
        write_expected(path, arguments.seed)
