import numpy as np

inputs = [np.linspace(-5, 5, 1000).reshape(20, 50)]


def forward(x):
    return np.logaddexp(0, x)


def backward(x, dy):
    return dy / (1 + np.exp(-x))
