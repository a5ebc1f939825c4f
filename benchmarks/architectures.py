"""Exports each architecture of zoo.py in three ways, and compares our results with PyTorch's.

A cell is the worst relative error among the outputs and the gradients of the inputs and parameters.
The dynamo exporter's optimiser folds some parameters, so there only those that it leaves count:
not one that is gone or changed, nor one that it copied for some of its uses, which a note names.
"""

import contextlib
import io
import logging
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from zoo import ZOO

from paddle_netop.engine import InputError, load_network
from paddle_netop.engine.io.onnx.reader import read_model
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run

EXPORTERS = {
    "TorchScript": {"dynamo": False, "do_constant_folding": False},
    "dynamo": {"dynamo": True, "optimize": False},
    "dynamo, optimised": {"dynamo": True, "optimize": True},
}
TOLERANCE = 1e-3


def worst_error(name, options, path):
    torch.manual_seed(0)
    module, inputs = ZOO[name]()
    for parameter in module.parameters():  # an exporter may merge those that are equal
        parameter.data += 0.01 * torch.randn_like(parameter)
    inputs = {f"x{k}": x.requires_grad_(x.is_floating_point()) for k, x in enumerate(inputs)}
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        arguments = module.eval(), tuple(inputs.values()), path
        torch.onnx.export(*arguments, input_names=list(inputs), opset_version=20, **options)

    network, outputs = load_network(path), [entry.name for entry in read_model(path).graph.output]
    feed = {k: Fed(x.detach().numpy()) for k, x in inputs.items()}
    draws = [op.writes[0] for op in network.net.leaves() if op.type == "random"]
    noise = Run(network, feed, fetch=[*draws, *outputs]).step()
    with mock.patch("torch.randn_like", side_effect=[torch.tensor(noise[k]) for k in draws]):
        ys = module(*inputs.values())
    ys = dict(zip(outputs, ys if isinstance(ys, tuple) else [ys], strict=True))
    dys = {f"{k}@GRAD": torch.randn_like(y) for k, y in ys.items()}
    torch.autograd.backward(list(ys.values()), list(dys.values()))

    sources = {k: x for k, x in inputs.items() if x.requires_grad}
    for k, parameter in module.named_parameters():
        stored = network.variables[k].value if k in network.variables else None
        is_split = any(repr(k) in note for note in network.notes)
        if not options.get("optimize") or (
            np.array_equal(stored, parameter.detach()) and not is_split
        ):
            sources[k] = parameter
    expected = ys | {f"{k}@GRAD": x.grad for k, x in sources.items()}
    feed |= {k: Fed(dy.numpy()) for k, dy in dys.items()}
    found = Run(network.with_backward(), feed, fetch=list(expected)).step()
    # A gradient that is zero in theory, as of a bias before a norm, is all rounding.
    floor = 1e-3 * max(float(value.detach().norm()) for value in expected.values())
    errors = ((found[k], value.detach().numpy()) for k, value in expected.items())
    return max(np.linalg.norm(a - b) / max(np.linalg.norm(b), floor) for a, b in errors)


def main(names):
    logging.disable(logging.WARNING)
    print(f"| architecture | {' | '.join(EXPORTERS)} |\n|---|---|---|---|")
    errors = []
    for name in names:
        cells = []
        for options in EXPORTERS.values():
            with tempfile.TemporaryDirectory() as folder:
                try:
                    errors.append(worst_error(name, options, Path(folder) / "model.onnx"))
                    cells.append(f"{errors[-1]:.0e}")
                except InputError as error:
                    errors.append(np.inf)
                    cells.append(f"refused: {error}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    matched = sum(error < TOLERANCE for error in errors)
    print(f"\n{matched} of {len(errors)} exports match. The worst error is {max(errors):.0e}.")
    return int(matched < len(errors))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ZOO))
