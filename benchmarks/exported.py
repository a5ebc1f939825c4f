"""A float32 step of present-day models: ours, from their ONNX files, against PyTorch's.

The runners take turns as in step.py. Sizes may follow a name, as in gpt:length=200,batch=3.
"""

import argparse
import inspect
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from models import MODELS, export
from step import compare, print_row


def write_model(request, batches, folder):
    """Gives whether it takes images."""
    name, _, listed = request.partition(":")
    sizes = {k: p.default for k, p in inspect.signature(MODELS[name]).parameters.items()}
    sizes |= {k: int(n) for k, n in (size.split("=") for size in listed.split(",") if size)}
    torch.manual_seed(0)
    module, (x, label) = MODELS[name](**sizes | {"batch": sizes["batch"] * batches})
    with warnings.catch_warnings(action="ignore"):
        export(module, (x, label), folder / "model.onnx")
    torch.save(module, folder / "model.pt")
    np.savez(folder / "feed.npz", x=x, label=label)
    return x.ndim == 4


def first_runs(folder):
    """The seconds of a whole `paddle-run`, with no kernel on disk and then with them."""
    command = [Path(sys.executable).with_name("paddle-run"), folder / "model.onnx", "--backward"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    for _ in range(2):
        start = time.perf_counter()
        subprocess.run(command, env=environment, capture_output=True, check=True)
        yield time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--batches", type=int, default=1, help="multiplies each model's batch")
    parser.add_argument("--eager-only", action="store_true", help="leave torch.compile out")
    parser.add_argument("--first-run", action="store_true", help="time compiling too")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each runner in each round")
    arguments = parser.parse_args(namespace=argparse.Namespace(device="cpu"))
    peers = ["eager"] if arguments.eager_only else ["eager", "compile"]

    ratios = []
    for request in arguments.models:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            has_images = write_model(request, arguments.batches, folder)
            files = folder / "model.onnx", folder / "feed.npz"
            turns, peaks, difference = compare(*files, peers, has_images, arguments)
            starts = list(first_runs(folder)) if arguments.first_run else []
        speedups = {peer: np.median(turns[peer] / turns["ours"]) for peer in peers}
        ratios.append((speedups["eager"], min(speedups.values())))
        cells = {"model": request}
        cells |= {f"{runner}, ms": f"{1e3 * np.median(s):.0f}" for runner, s in turns.items()}
        cells |= {f"× {peer}": f"{speedup:.2f}" for peer, speedup in speedups.items()}
        cells |= {f"{runner}, MiB": f"{peaks[runner] / 2**20:.0f}" for runner in ("ours", "eager")}
        cells["gradients differ by"] = f"{difference:.0e}"
        cells |= {f"{run} run, s": f"{s:.1f}" for run, s in zip(("first", "second"), starts)}
        print_row(cells, is_first=len(ratios) == 1)

    over_eager, over_faster = zip(*ratios)
    mean = statistics.geometric_mean
    print(f"\nAgainst eager: geometric mean {mean(over_eager):.2f}, lowest {min(over_eager):.2f}.")
    if not arguments.eager_only:
        print(f"Against the faster of the two: geometric mean {mean(over_faster):.2f}.")


if __name__ == "__main__":
    main()
