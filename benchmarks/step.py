"""A float32 forward and backward step: ours against PyTorch eager and JAX jit.

Each runner has a process of its own, and they take turns. Memory is read from Linux's /proc.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

from paddle_netop.engine.feed import settle_inputs
from paddle_netop.engine.infer import infer
from paddle_netop.engine.netfile import load_network

HERE = Path(__file__).parent
NETS = ["tiny_mlp", "wide_mlp", "text_context", "lenet", "conv_block"]


def write_feed(network, path):
    inputs = settle_inputs(network, {})
    offsets = {
        f"{name}@OFFSETS": spec.offsets for name, spec in inputs.specs.items() if spec.offsets
    }
    np.savez(path, **inputs.values(seed=0), **offsets)


def product_flops(network):
    """Of the step's matrix products and convolutions, done directly."""
    ops = list(network.with_backward().net.leaves())
    specs, flops = infer(ops, settle_inputs(network, {}).specs), 0
    for op in ops:
        kind = op.type.removesuffix("_grad")
        if kind in ("mul", "conv2d"):
            weight, y = specs[op.inputs[1]], specs[op.inputs[-1] if op.is_grad else op.outputs[0]]
            depth = weight.shape[0] if kind == "mul" else math.prod(weight.shape[1:])
            products = sum(name in op.writes for name in op.outputs[:2])
            flops += 2 * y.size * depth * products
    return flops


def product_peak(size=2048):
    a = np.random.default_rng(0).random((size, size), np.float32)
    b, out = a.T.copy(), np.empty_like(a)
    return 2 * size**3 / min(timeit.repeat(lambda: np.matmul(a, b, out=out), number=1, repeat=10))


def largest_difference(ours, theirs):
    """The norm of the difference over the norm of the gradient, for the worst variable."""
    with np.load(ours) as a, np.load(theirs) as b:
        assert set(a) == set(b), f"gradients of {sorted(a)} against {sorted(b)}"
        return max(float(np.linalg.norm(a[k] - b[k]) / np.linalg.norm(b[k])) for k in a)


def benchmark(net, peers, arguments, folder):
    path, feed = HERE / "networks" / f"{net}.json", folder / "feed.npz"
    network = load_network(path)
    write_feed(network, feed)
    has_images = any(len(variable.shape) == 4 for variable in network.variables.values())
    forms = ["default", "channels_last"][: 1 + has_images]
    runs = {(runner, form): [] for runner in peers for form in forms}
    runs = {("ours", "default"): [], **runs}
    for _ in range(arguments.rounds):
        for (runner, form), figures in runs.items():
            words = (
                runner,
                form,
                path,
                feed,
                arguments.device,
                arguments.seconds,
                folder / f"{runner}-{form}.npz",
            )
            command = [sys.executable, HERE / "worker.py", *map(str, words)]
            figures.append(
                json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            )

    row = {"net": net, "flops": product_flops(network), "difference": 0.0}
    for (runner, form), figures in runs.items():
        difference = largest_difference(
            folder / "ours-default.npz", folder / f"{runner}-{form}.npz"
        )
        # In float32, a few values round to the other side of a kink.
        assert difference < 5e-3, (
            f"{net}: {runner}'s gradients differ from ours by {difference:.1e}"
        )
        row["difference"] = max(row["difference"], difference)
        for key in "median_s", "peak_bytes":  # a peer gets the better of its forms on each count
            figure = statistics.median(run[key] for run in figures)
            row[runner, key] = min(row.get((runner, key), math.inf), figure)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=NETS)
    parser.add_argument(
        "--device", default="cpu", help="cpu or gpu[:N]; on a GPU, PyTorch is the only peer"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each runner in each round")
    arguments = parser.parse_args()
    on_cpu = arguments.device == "cpu"
    os.environ["CUPY_TF32"] = "0"  # the peer has it off too
    peers, peak = (["torch", "jax"], product_peak()) if on_cpu else (["torch"], None)

    ratios = []
    for net in arguments.nets:
        with tempfile.TemporaryDirectory() as folder:
            row = benchmark(net, peers, arguments, Path(folder))
        seconds = {runner: row[runner, "median_s"] for runner in ["ours", *peers]}
        ours, fastest = seconds["ours"], min(seconds[peer] for peer in peers)
        ratios.append((seconds["torch"] / ours, fastest / ours))
        cells = {"net": net, **{f"{name}, ms": f"{1e3 * s:.3g}" for name, s in seconds.items()}}
        cells["× torch"] = f"{ratios[-1][0]:.2f}"
        if on_cpu:
            cells["× faster peer"] = f"{ratios[-1][1]:.2f}"
            for runner in "ours", "torch":
                cells[f"{runner}, MiB"] = f"{row[runner, 'peak_bytes'] / 2**20:.1f}"
            cells["share of peak"] = f"{row['flops'] / ours / peak:.0%}"
        cells["gradients differ by"] = f"{row['difference']:.0e}"
        if len(ratios) == 1:
            print("| " + " | ".join(cells) + " |\n" + "|---" * len(cells) + "|")
        print("| " + " | ".join(cells.values()) + " |", flush=True)

    over_torch, over_faster = zip(*ratios)
    mean = statistics.geometric_mean
    print(
        f"\nAgainst PyTorch: geometric mean {mean(over_torch):.2f}, lowest {min(over_torch):.2f}."
    )
    if on_cpu:
        print(f"Against the faster peer: geometric mean {mean(over_faster):.2f}.")
        print(f"Matrix-product peak: {peak / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
