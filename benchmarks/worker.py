"""One runner on one net, in a process of its own.

For each number on stdin it steps for that many seconds, and prints the median step. At the end it
prints its peak memory, and saves its gradients.
"""

import ctypes
import gc
import re
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from peers import FINE_RATE, full_size_adamw, full_size_step, jax_step, module_step, torch_step


def our_step(path, feed, device, form):
    from paddle_netop.engine.io.netfile import load_network
    from paddle_netop.engine.runtime.feed import Fed
    from paddle_netop.engine.runtime.runner import Run, Settings
    from paddle_netop.kernels.arrays import to_host
    from paddle_netop.kernels.devices import open_device

    settings = Settings(open_device(device), kernels="fast")  # as `paddle-run --repeat` has it
    network = load_network(path)
    if path.endswith(".onnx"):  # as in PyTorch, the data gets no gradient
        network = replace(network, no_grad=(*network.no_grad, *feed))
    run = Run(network.with_backward(), {k: Fed(v) for k, v in feed.items()}, settings)

    def step():
        results = run.step()
        settings.device.synchronize()
        return results

    return step, to_host


def our_adamw(path, feed, device, form):
    """As `paddle-run --train` has it. Gives the first three losses in place of gradients."""
    from paddle_netop.engine.runtime.feed import Fed
    from paddle_netop.engine.runtime.runner import Settings
    from paddle_netop.engine.training.objective import Objective
    from paddle_netop.engine.training.optimizers import Optimizer
    from paddle_netop.engine.training.sizing import Sizing
    from paddle_netop.engine.training.trainer import Trainer

    settings = Settings(kernels="fast")
    sizing = Sizing(path, {k: Fed(v) for k, v in feed.items()}, settings, Objective("loss", None))
    trainer, losses = Trainer(sizing, settings, Optimizer.of("adamw", FINE_RATE, 0, None)), []
    trainer.validate(trainer.data)

    def step():
        losses.extend(trainer.epoch(len(losses) + 1))
        return {"losses": losses[:3]}

    return step, np.array


def resident_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def reset_peak():
    """Hand freed memory back, and give what is left: the libraries and their kernels."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes("VmRSS")


def serve(runner, form, net, feed, device, gradients):
    builders = {"ours": our_step, "torch": torch_step, "jax": jax_step, "eager": module_step}
    builders |= {"module": full_size_step, "ours-adamw": our_adamw, "module-adamw": full_size_adamw}
    build = builders.get(runner) or partial(module_step, compiled=True)
    build(net, dict(np.load(feed)), device, form)[0]()  # loads every library and kernel
    baseline = reset_peak()

    step, to_numpy = build(net, dict(np.load(feed)), device, form)
    enough = time.perf_counter() + 3
    for count in range(5):
        if count < 2 or time.perf_counter() < enough:
            step()
    print("ready", flush=True)
    for seconds in sys.stdin:
        step()  # the others' turns have emptied the caches
        times, deadline = [], time.perf_counter() + float(seconds)
        while (start := time.perf_counter()) < deadline:
            step()
            times.append(time.perf_counter() - start)
        print(np.median(times), flush=True)
    print(resident_bytes("VmHWM") - baseline)

    results = {
        name.removesuffix("@GRAD"): to_numpy(v) for name, v in step().items() if name != "loss"
    }
    np.savez(gradients, **results)


if __name__ == "__main__":
    serve(*sys.argv[1:])
