"""The time to check a 100×100 prelu: ours against torch.autograd.gradcheck, which needs 7 GB."""

import statistics
import timeit

import numpy as np
import torch

from paddle_netop.engine import gradcheck


def prelu(x, alpha):
    return np.where(x > 0, x, alpha * x)


def prelu_backward(x, alpha, dy):
    return np.where(x > 0, dy, alpha * dy), np.where(x > 0, 0, x * dy).sum().reshape(1)


def seconds(check, repeat):
    def passing():
        assert check()

    return statistics.median(timeit.repeat(passing, number=1, repeat=repeat))


if __name__ == "__main__":
    arrays = np.random.default_rng(0).normal(size=(100, 100)), np.array([0.25])
    tensors = tuple(torch.tensor(array, requires_grad=True) for array in arrays)
    theirs = seconds(lambda: torch.autograd.gradcheck(torch.prelu, tensors), 1)
    print(f"torch.autograd.gradcheck: {theirs:.1f} s")
    for name, check in {
        "the same PyTorch function": lambda: gradcheck(torch.prelu, tensors),
        "a NumPy function": lambda: gradcheck(prelu, arrays, prelu_backward),
    }.items():
        ours = seconds(check, 21)
        print(f"ours, on {name}: {1e3 * ours:.1f} ms, {theirs / ours:.0f} times faster")
