"""Patches that overlap leave nothing behind."""

import itertools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from paddle_netop.engine import gradcheck
from paddle_netop.engine.check.patching import patched


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_patches_end_in_any_order(order):
    module = SimpleNamespace(function=str)
    patches = {k: patched(module, "function", lambda inner, k=k: inner() + k) for k in "abc"}
    for patch in patches.values():
        patch.__enter__()
    for name in order:
        assert module.function() == "".join(patches)
        patches.pop(name).__exit__(None, None, None)
    assert module.function is str


def test_checks_on_two_threads_leave_numpy_and_the_warnings_as_they_were():
    empty, filters = np.empty, list(warnings.filters)
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def check(entered, awaited):
        def backward(x, dy):
            if np.isnan(np.empty(1000)).all() and np.empty is not empty:
                entered.set()
                assert awaited.wait(60)
            return dy * np.cos(x)

        return gradcheck(np.sin, [np.arange(5.0)], backward)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(check, first_in, second_in)
        assert first_in.wait(60)
        second = pool.submit(check, second_in, first_out)
        assert first.result()
        first_out.set()
        assert second.result()
    assert np.empty is empty and warnings.filters == filters
