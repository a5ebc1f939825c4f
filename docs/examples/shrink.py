import numpy as np

inputs = [np.random.default_rng(0).normal(size=1000).astype(np.float32)]


def forward(x):
    return np.sign(x) * np.maximum(abs(x) - 0.5, 0)


def backward(x, dy):
    return dy * (abs(x) > 0.5)
