"""The vector kernels' own exp, log, tanh and erf, against the C library's."""

import math

import numpy as np
import pytest

from paddle_netop.kernels.cpu.elementwise import evaluate

WIDE = np.linspace(-1, 1, 20_001) ** 3
FUNCTIONS = {
    "exp": (lambda x: [np.exp(x)], math.exp, 87 * WIDE),
    "log": (lambda x: [np.log(x)], math.log, np.exp(94 * WIDE - 7 * WIDE**2)),
    "tanh": (lambda x: [np.tanh(x)], math.tanh, 25 * WIDE),
    "erf": (lambda x: [x.erf()], math.erf, 7 * WIDE),
}
LIMITS = {
    "exp": {math.inf: math.inf, -math.inf: 0, 1e3: math.inf, -1e3: 0, 0: 1},
    "log": {math.inf: math.inf, -math.inf: math.nan, -1: math.nan, 0: -math.inf, 1: 0},
    "tanh": {math.inf: 1, -math.inf: -1, 0: 0},
    "erf": {math.inf: 1, -math.inf: -1, 0: 0},
}


def computed(name, values, dtype):
    x = np.array(values, dtype)
    evaluate(FUNCTIONS[name][0], [x], [y := np.empty_like(x)])
    return x, y


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_is_within_a_few_roundings(name, dtype):
    _, exact, values = FUNCTIONS[name]
    x, y = computed(name, values, dtype)
    np.testing.assert_allclose(y, list(map(exact, x.tolist())), 12 * np.finfo(dtype).eps)
    limits = LIMITS[name] | {math.nan: math.nan}
    np.testing.assert_array_equal(computed(name, list(limits), dtype)[1], list(limits.values()))
