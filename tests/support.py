"""Helpers that several test files share."""

import json
from pathlib import Path

import numpy as np

from paddle_netop.engine import create_op, grad_op, run
from paddle_netop.engine.check.operators.samples import one_op_network, sample_variables
from paddle_netop.engine.runtime.runner import Run

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"


def op(kind, inputs, outputs, **attrs):
    """An op's description. Strings are flat lists of names: op("mul", "x w", "y")."""
    inputs, outputs = (
        side.split() if isinstance(side, str) else side for side in (inputs, outputs)
    )
    return {"type": kind, "inputs": inputs, "outputs": outputs, "attrs": attrs}


def document(variables, ops, **rest):
    """A network file's content. A list stands for a variable of that shape."""
    variables = {k: {"shape": v} if isinstance(v, list) else v for k, v in variables.items()}
    return {"format": 1, "variables": variables, "ops": ops, **rest}


def write_json(path, content):
    Path(path).write_text(json.dumps(content), encoding="utf-8")
    return path


def forward_and_backward(description, scope, dy=None):
    """`scope` after running an op and its grad op. dy defaults to 1, 2, 3, …"""
    scope, forward = dict(scope), create_op(description)
    run(forward, scope)
    for name in forward.writes:
        y = scope[name]
        scope[f"{name}@GRAD"] = np.arange(1.0, y.size + 1).reshape(y.shape) if dy is None else dy
    run(grad_op(forward), scope)
    return scope


def sample_network(declared, sample):
    return one_op_network(declared, sample_variables(declared, sample), sample.attrs)


def completed(network, feed):
    """`feed`, with a drawn value for each input that it lacks."""
    return Run(network, fetch=list(network.variables)).step() | feed


def spoilt_feeds(network, values):
    """Pairs of feeds: a clean one, and a copy with one of `values` somewhere in one tensor."""
    rng = np.random.default_rng(0)
    floats = [name for name, variable in network.variables.items() if variable.is_float]
    clean = Run(network, fetch=[*floats, *network.starts]).step()
    indices = {name: x for name, x in completed(network, {}).items() if name not in floats}
    for name in network.starts:
        clean[f"{name}@GRAD"] = rng.normal(size=clean.pop(name).shape)
    for name, tensor in clean.items():
        for value in values if tensor.size else ():
            spoilt = tensor.copy()
            spoilt.flat[rng.integers(tensor.size)] = value
            yield indices | clean, indices | clean | {name: spoilt}


def custom(forward, backward, jvp=None, vmap=None):
    """A PyTorch Function, with `backward(ctx, *inputs, *dys)` and `jvp(*inputs, *tangents)`."""
    import torch

    def setup_context(ctx, inputs, _):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    rules = {
        "forward": lambda *inputs: forward(*inputs),
        "setup_context": setup_context,
        "backward": lambda ctx, *dys: backward(ctx, *ctx.saved_tensors, *dys),
        "jvp": jvp and (lambda ctx, *tangents: jvp(*ctx.saved_tensors, *tangents)),
        "vmap": vmap,
    }
    methods = {name: staticmethod(rule) for name, rule in rules.items() if rule}
    return type("Custom", (torch.autograd.Function,), methods).apply
