"""Every fast CPU kernel against the plain one."""

import itertools
import multiprocessing
from dataclasses import replace

import numpy as np
import pytest
import threadpoolctl
from support import sample_network

from paddle_netop.engine.check.operators.samples import samples_of
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings
from paddle_netop.kernels import Sample, ids, registry, sequences, tied
from paddle_netop.kernels.cpu import threads, winograd
from paddle_netop.kernels.declaration import Operator
from paddle_netop.kernels.windows import Window

FAST = {
    name: declared
    for name, declared in registry.registered().items()
    if isinstance(declared, Operator) and name == declared.type
    if registry.fast_kernels(declared, "cpu")
}
LENGTHS = [0, 700, 1, 0, 333, 2, 1200, 0]
WINOGRAD = [
    Sample((3, 16, 17, 19), (32, 16, 3, 3), (32,), paddings=[1, 1]),
    Sample((2, 32, 45, 38), (16, 32, 3, 3)),
    Sample((19, 16, 7, 7), (16, 16, 3, 3), (16,), paddings=[1, 1]),
    Sample((9, 16, 9, 6), (16, 16, 3, 3), paddings=[2, 3]),
]
# Large enough for several threads and blocks, and of sizes that leave remainders.
LARGE = {
    "prelu": [
        Sample((301, 1009), [-0.3]),
        Sample((301, 1009), (1009,), mode="channel"),
        Sample(tied((7, 5, 71, 73)), (5,), mode="channel"),
        Sample((29, 3, 2003), (3, 2003), mode="element"),
    ],
    "mul": [
        Sample((m, k), (k, n)) for m, k, n in [(301, 130, 129), (129, 130, 301), (40, 3001, 41)]
    ],
    "add": [Sample([(301, 503)] * 3)],
    "add_two": [Sample((301, 503), (301, 503))],
    "rowwise_add": [Sample((3, 101, 503), (503,))],
    "elementwise_mul": [Sample((301, 503), (301, 503))],
    "mean": [Sample((301, 503))],
    "lookup_table": [Sample((901, 77), ids((2003,), 901))],
    "context_projection": [
        Sample(sequences(LENGTHS, 33), (4, 33), context_start=-2, context_length=5),
        Sample(sequences(LENGTHS, 33), context_start=1, context_length=3),
    ],
    "sequence_pool": [
        Sample(sequences(LENGTHS, 67, ties=ties), pool_type=kind)
        for kind, ties in [("sum", False), ("average", False), ("max", False), ("max", True)]
    ],
    "cross_map_normal": [
        Sample((5, 7, 33, 35), size=4, scale=0.5, pow=p) for p in (0.75, 0.5, 0.6)
    ],
    "pool2d": [
        Sample(tied((5, 7, 33, 35)), ksize=[2, 2]),
        Sample((5, 7, 33, 35), ksize=[3, 3], strides=[2, 2], paddings=[1, 1]),
        Sample((5, 7, 33, 35), ksize=[2, 3], paddings=[1, 0], pool_type="average"),
    ],
    "conv2d": [
        *WINOGRAD,
        Sample((37, 20, 12, 12), (50, 20, 5, 5), (50,)),
        Sample((3, 6, 101, 83), (8, 3, 5, 4), (8,), groups=2, paddings=[2, 1], dilations=[1, 2]),
        Sample((2, 3, 131, 120), (8, 3, 7, 7), strides=[2, 2], paddings=[3, 3]),
        Sample((11, 6, 5, 6), (64, 3, 3, 3), (64,), groups=2),
        Sample((0, 3, 5, 5), (2, 3, 3, 3), (2,)),
    ],
}
CASES = [
    pytest.param(declared, sample, id=f"{name}-{index}")
    for name, declared in FAST.items()
    for index, sample in enumerate([*samples_of(declared), *LARGE.get(name, [])])
]


@pytest.fixture(autouse=True)
def _three_threads(monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 3)


def results(network, kernels, dtype, feed):
    run = Run(network.with_backward(), feed, Settings(dtype=dtype, kernels=kernels))
    run.step()  # the second step finds the buffers dirty
    return run.step()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("declared", "sample"), CASES)
def test_fast_kernels_agree_with_plain_ones(declared, sample, dtype):
    network = sample_network(declared, sample)
    shape = Run(network).step()["Out"].shape
    feed = {"Out@GRAD": Fed(np.random.default_rng(0).normal(size=shape))}
    floats = [name for name, variable in network.variables.items() if variable.is_float]
    for frozen in [(), *itertools.combinations(floats, len(floats) - 1)]:
        subset = replace(network, no_grad=frozen)
        plain, fast = (results(subset, kernels, dtype, feed) for kernels in ("plain", "fast"))
        assert plain.keys() == fast.keys()
        for name, expected in plain.items():
            tolerance = 300 * np.finfo(dtype).eps * np.abs(expected).max(initial=1)
            np.testing.assert_allclose(fast[name], expected, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("count", [1, 2])
def test_products_agree_on_fewer_threads(monkeypatch, count):
    monkeypatch.setattr(threads, "THREADS", count)
    for sample in LARGE["mul"]:
        test_fast_kernels_agree_with_plain_ones(FAST["mul"], sample, "float32")


@pytest.mark.parametrize("sample", WINOGRAD)
def test_the_winograd_cases_do_take_winograd(sample):
    x, filters = sample.inputs[:2]
    window = Window(x[2:], filters[2:], (1, 1), sample.attrs.get("paddings", (0, 0)))
    assert winograd.applies(x[1], filters[0], x[0], window, 1)


@pytest.mark.parametrize("name", ["pool2d", "sequence_pool", "prelu", "softmax_with_cross_entropy"])
def test_a_nan_reaches_the_same_outputs(name):
    for sample in samples_of(FAST[name]):
        network = sample_network(FAST[name], sample)
        x = Run(network, fetch=["X"]).step()["X"].copy()
        x.flat[1::7] = np.nan
        plain, fast = (
            results(network, kind, "float64", {"X": Fed(x)}) for kind in ("plain", "fast")
        )
        for key, expected in plain.items():
            np.testing.assert_allclose(fast[key], expected, atol=1e-12, err_msg=key)


def test_an_error_in_another_thread_reaches_the_caller():
    def task(start, stop):
        return 1 / (start == 0)

    with pytest.raises(ZeroDivisionError):
        threads.share(task, 10, 10 * threads.GRAIN)
    assert threads.share(lambda start, stop: (start, stop), 10, 10 * threads.GRAIN) == [
        (0, 3),
        (3, 6),
        (6, 10),
    ]


def _parts_of_ten():
    return threads.share(range, 10, 10 * threads.GRAIN)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_starts_threads_of_its_own():
    ours = _parts_of_ten()
    child = multiprocessing.get_context("fork").Process(target=_parts_of_ten, daemon=True)
    child.start()
    child.join(60)
    assert (ours, child.exitcode) == ([range(3), range(3, 6), range(6, 10)], 0)


def test_blas_gets_its_threads_back_after_an_error():
    before = threadpoolctl.threadpool_info()
    with pytest.raises(KeyError), threads.one_blas_thread():
        raise KeyError
    assert threadpoolctl.threadpool_info() == before
