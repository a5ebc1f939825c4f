"""Seven architectures at their real sizes, beside PyTorch eager: a step, an AdamW step and a check.

The runners take turns as in step.py, and memory is the peak above a process's libraries and
kernels. Needs transformers. With --rounds 0 nothing is timed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from peak import peak_flops
from real_models import measure
from step import HERE, Worker, print_row

MODELS = ["distilgpt2", "distilbert", "vit_base", "whisper_tiny", "resnet50"]
MODELS += ["convnext_tiny", "wav2vec2_base"]  # nothing was tuned on these
CONVOLUTIONAL = ["resnet50", "convnext_tiny"]
TOLERANCE = 5e-3
"""In float32, a few values round to the other side of a kink."""


def export(folder, *flags):
    """In a process of its own, whose memory no later one inherits. Gives bytes and flops."""
    folder.mkdir()
    command = [sys.executable, HERE / "full_size_models.py", folder, *flags]
    return map(int, subprocess.check_output(command).split()[-2:])


def difference(ours, theirs):
    """For the worst tensor. A gradient that is zero in theory is all rounding."""
    with np.load(ours) as a, np.load(theirs) as b:
        assert set(a) == set(b), f"only one side has {sorted(set(a) ^ set(b))}"
        norms = {name: np.linalg.norm(b[name]) for name in b}
        floor = 1e-4 * max(norms.values())
        return max(float(np.linalg.norm(a[k] - b[k]) / max(norms[k], floor)) for k in b)


def contest(folder, suffix, arguments):
    """Our worker, PyTorch's best seconds and bytes, the machine's peaks, and the results' gap."""
    files = folder / "model.onnx", folder / "feed.npz"
    ours = Worker(f"ours{suffix}", "default", *files, "cpu")
    forms = ["default", "channels_last"][: 1 + (folder.name in CONVOLUTIONAL)]
    peers = [Worker(f"module{suffix}", form, *files, "cpu") for form in forms]
    flops = []
    for _ in range(arguments.rounds):
        for worker in *peers, ours:
            worker.take_turn(arguments.seconds)
        flops.append(peak_flops())
    for worker in ours, *peers:
        worker.finish()
    gap = max(difference(ours.gradients, peer.gradients) for peer in peers)
    assert gap < TOLERANCE, f"{folder.name}: PyTorch's results differ from ours by {gap:.1e}"
    turns = min((peer.turns for peer in peers), key=sum)
    return ours, np.array(turns), min(peer.peak_bytes for peer in peers), np.array(flops), gap


def model_row(folder, arguments, speedups):
    weights, flops = export(folder, *["--flops"] * bool(arguments.rounds))
    cells = {"model": folder.name, "weights, MB": f"{weights / 1e6:.0f}"}
    for work, suffix, results in ("step", "", "gradients"), ("AdamW", "-adamw", "losses"):
        ours, turns, peak, machine, gap = contest(folder, suffix, arguments)
        if arguments.rounds:
            speedups[work].append(np.median(turns / ours.turns))
            cells[f"{work}, ms"] = f"{1e3 * np.median(ours.turns):.0f}"
            cells[f"{work}, × PyTorch"] = f"{speedups[work][-1]:.2f}"
            cells[f"{work}, share of peak"] = f"{np.median(flops / machine / ours.turns):.0%}"
            cells["peak, GFLOP/s"] = f"{np.median(machine) / 1e9:.0f}"
        cells[f"{work}, MB"] = f"{ours.peak_bytes / 1e6:.0f}"
        cells[f"PyTorch's {work}, MB"] = f"{peak / 1e6:.0f}"
        cells[f"{results} differ by"] = f"{gap:.0e}"
    return cells | {"AdamW, copies of the weights": f"{ours.peak_bytes / weights:.1f}"}


def check_line(folder):
    weights, _ = export(folder)
    words = "net", folder / "model.onnx", "--feed", folder / "feed.npz"
    report, _, peak = measure("paddle-gradcheck", *words)
    return (
        f"paddle-gradcheck net on distilbert, two sentences of 16 tokens: {report['verdict']}. "
        f"The process takes {peak / 1e9:.2f} GB, or {peak / weights:.1f} copies of the weights."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="for each runner in each round")
    parser.add_argument("--no-check", action="store_true", help="leave paddle-gradcheck out")
    arguments = parser.parse_args()
    speedups = {"step": [], "AdamW": []}

    for position, name in enumerate(arguments.models):
        with tempfile.TemporaryDirectory() as folder:
            cells = model_row(Path(folder, name), arguments, speedups)
        print_row(cells, is_first=not position)
    print()
    for work, ratios in speedups.items() if arguments.rounds else ():
        mean = statistics.geometric_mean(ratios)
        print(f"{work} against PyTorch: geometric mean {mean:.2f}, lowest {min(ratios):.2f}.")
    if not arguments.no_check:
        with tempfile.TemporaryDirectory() as folder:
            print(check_line(Path(folder, "distilbert_short")))


if __name__ == "__main__":
    main()
