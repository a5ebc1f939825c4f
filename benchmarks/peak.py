"""The machine's peak: multiply-adds on registers alone, on every thread that the runner uses."""

import statistics
import timeit

import numpy as np

from paddle_netop.kernels.cpu.threads import THREADS
from paddle_netop.kernels.cpu.vector import Register, lane_count, loop, run, staged

CHAINS, LAPS = 12, 2_000_000
"""Independent chains hide the latency, and twelve fit in any processor's registers."""


@staged
def multiply_add(x, laps):
    factor, chains = x.load(0), [Register(x.load(0) + k) for k in range(CHAINS)]
    for _ in loop(0, laps):
        for chain in chains:
            chain.value = chain.value * factor + factor
    x.store(0, sum(chain.value for chain in chains))


def peak_flops():
    """In float32, at this moment: a shared machine's peak drifts."""
    lanes = lane_count(np.dtype(np.float32))

    def on_every_thread():
        run([multiply_add(np.zeros(lanes, np.float32), LAPS) for _ in range(THREADS)])

    seconds = statistics.median(timeit.repeat(on_every_thread, number=1, repeat=15))
    return THREADS * LAPS * CHAINS * lanes * 2 / seconds
