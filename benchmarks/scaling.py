"""Whole-process start-up against importing PyTorch, and growth with batch and operator count."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from step import HERE, NETS
from worker import reset_peak, resident_bytes

from paddle_netop.engine.io.netfile import load_network
from paddle_netop.engine.runtime.runner import Run, Settings

BIN = Path(sys.executable).parent
COMMANDS = {
    'python -c "import torch"': [sys.executable, "-c", "import torch"],
    "paddle-run mlp": [BIN / "paddle-run", "mlp"],
    "paddle-gradcheck op prelu": [BIN / "paddle-gradcheck", "op", "prelu"],
}


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def start_up(rounds=9):
    times = {name: [] for name in COMMANDS}
    for _ in range(rounds):
        for name, command in COMMANDS.items():
            times[name].append(
                timed(lambda c=command: subprocess.run(c, capture_output=True, check=True))
            )
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print("| command | seconds | of importing PyTorch |\n|---|---|---|")
    for name, seconds in medians.items():
        print(f"| `{name}` | {seconds:.2f} | {seconds / next(iter(medians.values())):.2f} |")


def with_batch(net, factor):
    content = json.loads((HERE / "networks" / f"{net}.json").read_text())
    for variable in content["variables"].values():
        if not variable.get("parameter"):
            rows, ends = variable["shape"][0], variable.get("offsets", [])[1:]
            variable["shape"][0] *= factor
            if ends:
                variable["offsets"] = [0, *(i * rows + end for i in range(factor) for end in ends)]
    return content


def deep_net(count):
    """Residual layers that all share one weight, and overwrite one name."""
    layer = [
        {"type": "mul", "inputs": ["h", "w"], "outputs": ["z"]},
        {"type": "tanh", "inputs": ["z"], "outputs": ["z"]},
        {"type": "scale", "inputs": ["z"], "outputs": ["z"], "attrs": {"scale": 1e-3}},
        {"type": "add_two", "inputs": ["h", "z"], "outputs": ["h"]},
    ]
    ops = [*layer * (count // 4), {"type": "mean", "inputs": ["h"], "outputs": ["loss"]}]
    variables = {"h": {"shape": [8, 16]}, "w": {"shape": [16, 16], "parameter": True}}
    return {"format": 1, "variables": variables, "ops": ops, "loss": "loss"}


def measure(path, warm_up, what):
    """Seconds and peak bytes of a steady step, or of all from loading to the end of the first."""

    def first_step(path=path):
        run = Run(load_network(path).with_backward(), settings=Settings(kernels="fast"))
        run.step()
        return run

    first_step(warm_up)  # loads every library and kernel
    baseline = reset_peak()
    if what == "step":
        run = first_step()
        seconds = statistics.median(run.time_steps(max(7, int(1 / timed(run.step)))))
        return seconds, resident_bytes("VmHWM") - baseline
    return timed(first_step), resident_bytes("VmHWM") - baseline


def growth(title, warm_up, small, large, what, rounds=5):
    """The two sizes take turns, each in a fresh process, so that both meet the same drift."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"{index}.json" for index in range(3)]
        for path, content in zip(paths, (warm_up, small, large)):
            path.write_text(json.dumps(content))
        commands = [[sys.executable, __file__, path, paths[0], what] for path in paths[1:]]
        figures = [
            [json.loads(subprocess.check_output(command)) for command in commands]
            for _ in range(rounds)
        ]
    (seconds, peak), (more_seconds, higher_peak) = np.median(figures, axis=0)
    times = f"{1e3 * seconds:.4g} → {1e3 * more_seconds:.5g} | {more_seconds / seconds:.1f}"
    sizes = f"{peak / 2**20:.1f} → {higher_peak / 2**20:.1f} | {higher_peak / peak:.1f}"
    print(f"| {title} | {times} | {sizes} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(*sys.argv[1:])))
    else:
        start_up()
        print("\n| tenfold | ms | × | MiB | × |\n|---|---|---|---|---|")
        for net in NETS:
            growth(f"batch of {net}", *(with_batch(net, n) for n in (1, 1, 10)), "step")
        # A large warm-up would leave Python free memory, and hide much of the smaller net's.
        growth("2,000 operators", *map(deep_net, (8, 2_000, 20_000)), "all", rounds=9)
