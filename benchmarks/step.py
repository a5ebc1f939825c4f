"""A float32 forward and backward step: ours against PyTorch eager and JAX jit.

Each runner has a process of its own, and they take short turns. A ratio is the median over rounds
of the ratio within a round, which holds while a shared machine's speed drifts. Memory is read
from Linux's /proc.
"""

import argparse
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE

import numpy as np
from peak import peak_flops

from paddle_netop.engine.graph.infer import infer
from paddle_netop.engine.io.netfile import load_network
from paddle_netop.engine.runtime.feed import settle_inputs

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


def largest_difference(ours, theirs):
    """The norm of the difference over the norm of the gradient, for the worst variable."""
    with np.load(ours) as a, np.load(theirs) as b:
        assert set(a) == set(b), f"gradients of {sorted(a)} against {sorted(b)}"
        return max(float(np.linalg.norm(a[k] - b[k]) / np.linalg.norm(b[k])) for k in a)


class Worker:
    def __init__(self, runner, form, net, feed, device):
        self.runner, self.gradients = runner, feed.with_name(f"{runner}-{form}.npz")
        words = runner, form, net, feed, device, self.gradients
        command = [sys.executable, HERE / "worker.py", *words]
        self.process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        assert self.process.stdout.readline() == "ready\n", f"{runner} did not start"
        self.turns = []

    def take_turn(self, seconds):
        time.sleep(0.05)  # until the last one's threads have stopped spinning
        print(seconds, file=self.process.stdin, flush=True)
        self.turns.append(float(self.process.stdout.readline()))

    def finish(self):
        self.peak_bytes = int(self.process.communicate()[0])


def benchmark(net, peers, arguments, folder):
    path, feed = HERE / "networks" / f"{net}.json", folder / "feed.npz"
    network = load_network(path)
    write_feed(network, feed)
    has_images = any(len(variable.shape) == 4 for variable in network.variables.values())
    return compare(path, feed, peers, has_images, arguments)


def compare(path, feed, peers, has_images, arguments):
    """Each runner's median step in each round, its peak memory, and how far gradients differ."""
    forms = ["default", "channels_last"][: 1 + has_images]
    entrants = [("ours", "default"), *itertools.product(peers, forms)]
    workers = [Worker(*entrant, path, feed, arguments.device) for entrant in entrants]
    for _ in range(arguments.rounds):
        for worker in workers:
            worker.take_turn(arguments.seconds)
    for worker in workers:
        worker.finish()

    difference = max(largest_difference(workers[0].gradients, w.gradients) for w in workers[1:])
    # In float32, a few values round to the other side of a kink.
    assert difference < 5e-3, (
        f"{path.name}: a peer's gradients differ from ours by {difference:.1e}"
    )
    turns, peaks = {}, {}
    for runner in "ours", *peers:  # a peer gets the better of its forms on each count
        own = [worker for worker in workers if worker.runner == runner]
        turns[runner] = np.array(min((worker.turns for worker in own), key=np.median))
        peaks[runner] = min(worker.peak_bytes for worker in own)
    return turns, peaks, difference


def print_row(cells, is_first):
    if is_first:
        print("| " + " | ".join(cells) + " |\n" + "|---" * len(cells) + "|")
    print("| " + " | ".join(cells.values()) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=NETS)
    parser.add_argument(
        "--device", default="cpu", help="cpu or gpu[:N]; on a GPU, PyTorch is the only peer"
    )
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each runner in each round")
    arguments = parser.parse_args()
    on_cpu = arguments.device == "cpu"
    os.environ["CUPY_TF32"] = "0"  # the peer has it off too
    peers = ["torch", "jax"] if on_cpu else ["torch"]

    ratios = []
    for net in arguments.nets:
        with tempfile.TemporaryDirectory() as folder:
            turns, peaks, difference = benchmark(net, peers, arguments, Path(folder))
        speedups = {peer: np.median(turns[peer] / turns["ours"]) for peer in peers}
        ratios.append((speedups["torch"], min(speedups.values())))
        cells = {"net": net}
        cells |= {f"{runner}, ms": f"{1e3 * np.median(s):.3g}" for runner, s in turns.items()}
        cells["× torch"] = f"{ratios[-1][0]:.2f}"
        if on_cpu:
            cells["× faster peer"] = f"{ratios[-1][1]:.2f}"
            cells |= {f"{name}, MiB": f"{peaks[name] / 2**20:.1f}" for name in ("ours", "torch")}
            flops = product_flops(load_network(HERE / "networks" / f"{net}.json"))
            cells["share of peak"] = f"{flops / np.median(turns['ours']) / peak_flops():.0%}"
        cells["gradients differ by"] = f"{difference:.0e}"
        print_row(cells, is_first=len(ratios) == 1)

    over_torch, over_faster = zip(*ratios)
    mean = statistics.geometric_mean
    print(
        f"\nAgainst PyTorch: geometric mean {mean(over_torch):.2f}, lowest {min(over_torch):.2f}."
    )
    if on_cpu:
        print(f"Against the faster peer: geometric mean {mean(over_faster):.2f}.")


if __name__ == "__main__":
    main()
