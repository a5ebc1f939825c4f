"""Every fast CPU kernel against the plain one."""

import gc
import itertools
import multiprocessing
import os
import platform
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
import threadpoolctl
from support import ROOT, completed, sample_network

from paddle_netop.engine.check.operators.pairs import run_call
from paddle_netop.engine.check.operators.samples import samples_of
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings
from paddle_netop.kernels import Sample, ids, registry, sequences, tied, uniform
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
    Sample((9, 17, 9, 6), (19, 17, 3, 3), paddings=[2, 2]),
    Sample((33, 96, 9, 11), (112, 96, 3, 3), (112,), paddings=[1, 1]),
    Sample((4, 70, 7, 7), (200, 70, 3, 3), (200,), paddings=[1, 1]),
    Sample((1, 16, 7, 290), (64, 16, 3, 3), paddings=[1, 0]),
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
    "add": [Sample([(301, 503)] * count) for count in (3, 6)],
    "sgd": [Sample(*[(7, 4099)] * 3, learning_rate=0.1, momentum=0.9, weight_decay=0.2)],
    "reshape": [Sample((7, 33, 129), shape=[-1, 43])],
    "fold_batch_norm": [Sample((37, 41, 3, 3), (37,), (37,), (37,), uniform((37,), 1, 2), (37,))],
    "add_two": [Sample((301, 503), (301, 503))],
    "rowwise_add": [Sample((3, 101, 503), (503,))],
    "elementwise_mul": [Sample((301, 503), (301, 503))],
    **{
        kind: [Sample((7, 33, 129), (7, 1, 129)), Sample((5, 1), uniform((3, 1, 4099), 1, 2))]
        for kind in ("elementwise_add", "elementwise_sub", "elementwise_div")
    },
    **{
        kind: [Sample(uniform((7, 4099), -9, 9))]
        for kind in ("relu", "sigmoid", "tanh", "exp", "erf", "gelu", "abs", "scale", "softmax")
    },
    **{kind: [Sample(uniform((7, 4099), 1e-3, 9))] for kind in ("log", "sqrt", "log_softmax")},
    "clip": [Sample(tied((7, 4099)), min=-1.0, max=0.5)],
    "add_activation": [Sample([(3, 7, 33, 35), (7, 1, 1), (3, 7, 33, 35)], activation="relu")],
    "layer_norm": [Sample((41, 1301), (1301,), (1301,))],
    "rms_norm": [Sample((41, 1301), (1301,))],
    "batch_norm": [Sample((5, 7, 33, 35), (7,), (7,))],
    "concat": [Sample([(301, 3, 50), (301, 3, 1), (301, 3, 17)], axis=-1)],
    "gather": [Sample((901, 7, 11), ids((3, 701), 901))],
    "linear": [
        Sample((3, 101, 530), (530, 291), (291,)),
        Sample((291, 130), (70, 130), (70,), transposed=True),
        Sample((3, 530), (531, 530), (531,), transposed=True),
    ],
    "matmul": [
        Sample((3, 33, 130), (130, 67)),
        Sample((2, 3, 33, 130), (2, 3, 130, 67)),
        Sample((2, 1, 71, 70), (2, 1, 70, 67)),
    ],
    "attention": [
        Sample((2, 3, 71, 19), (2, 3, 71, 19), (2, 3, 71, 37), scale=0.2, causal=True),
        Sample((3, 35, 8), (3, 101, 8), (3, 101, 8), (3, 1, 101), scale=0.3),
        Sample((3, 67, 8), (3, 35, 8), (3, 35, 8), (67, 35), scale=0.3, causal=True),
        Sample((1101, 4), (1101, 4), (1101, 4), (1101, 1101), causal=True),
    ],
    "rnn": [
        Sample(
            (7, batch, gates * 37),
            uniform((gates * 37, 37), -0.2, 0.2),
            (n, batch, 37),
            (gates * 37,),
            cell=cell,
        )
        for batch in (19, 1, 7)  # each has another height of tile
        for cell, gates, n in [("lstm", 4, 2), ("gru", 3, 1)]
    ],
    "softmax_with_cross_entropy": [Sample(uniform((41, 1301), -30, 30), ids((41, 1), 1301))],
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
        Sample(tied((3, 19, 33, 35)), ksize=[3, 3], strides=[2, 2], paddings=[1, 1]),
    ],
    "conv2d": [
        *WINOGRAD,
        Sample((37, 20, 12, 12), (50, 20, 5, 5), (50,)),
        Sample((3, 6, 101, 83), (8, 3, 5, 4), (8,), groups=2, paddings=[2, 1], dilations=[1, 2]),
        Sample((2, 3, 131, 120), (8, 3, 7, 7), strides=[2, 2], paddings=[3, 3]),
        Sample((11, 6, 5, 6), (64, 3, 3, 3), (64,), groups=2),
        Sample((3, 37, 19, 21), (37, 1, 3, 3), (37,), groups=37, strides=[2, 1], paddings=[1, 2]),
        Sample((3, 37, 19, 21), (45, 37, 1, 1), (45,)),
        Sample((2, 37, 19, 21), (45, 37, 1, 1)),
        Sample((3, 31, 39, 37), (61, 31, 3, 2), (61,), strides=[2, 2], paddings=[1, 0]),
        Sample((1, 93, 7, 9), (95, 93, 2, 3), dilations=[2, 1]),
        Sample((5, 530, 7, 7), (140, 530, 1, 1), (140,)),
        Sample((1, 9, 700, 1), (20, 9, 3, 1), (20,), strides=[2, 1], paddings=[1, 0]),
        Sample((2, 3, 64, 48), (40, 3, 16, 16), (40,), strides=[16, 16]),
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


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("declared", "sample"), CASES)
def test_fast_kernels_agree_with_plain_ones(declared, sample, dtype):
    network = sample_network(declared, sample)
    outputs, rng = Run(network).step(), np.random.default_rng(0)
    given = ["Out"] if "Out" in outputs else outputs
    feed = {f"{name}@GRAD": Fed(rng.normal(size=outputs[name].shape)) for name in given}
    floats = [name for name, variable in network.variables.items() if variable.is_float]
    alone = itertools.combinations(floats, len(floats) - 1) if dtype == "float32" else []
    for frozen in [(), *alone]:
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


def test_a_convolution_keeps_under_a_word_for_each_pixel():
    def convolve(side):
        sample = Sample((1, 3, side, side), (4, 3, 3, 3), paddings=[1, 1])
        Run(sample_network(FAST["conv2d"], sample), settings=Settings(kernels="fast")).step()

    convolve(1001)  # compiles, and makes the scratch space
    tracemalloc.start()
    convolve(1000)
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 1000 * 1000 * 8


@pytest.mark.parametrize("name", LARGE)
def test_inputs_may_be_views(name):
    """As the result of a transpose, a slice or a flip is."""
    views = (
        lambda x: x.T.copy().T,
        lambda x: np.stack([x, x], -1)[..., 0],
        lambda x: np.flip(np.flip(x).copy()),
    )
    whole = sample_network(FAST[name], LARGE[name][-1 if name != "conv2d" else 8]).with_backward()
    program = Run(whole, settings=Settings(kernels="fast", optimize=False)).program
    for call in program.trace():
        for view in views:
            inputs = {name: view(program.scope[name]) for name in call.op.values_read}
            for output, found in run_call(call, inputs).items():
                expected = program.scope[output]
                np.testing.assert_allclose(found, expected, 0, 1e-5 * abs(expected).max(initial=1))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("processor", ["x86-64:+sse2", "x86-64-v3:+sse2,+avx"])
def test_older_processors_get_narrower_vectors(processor):
    name, features = processor.split(":")
    if "+avx" in features and not llvm.get_host_cpu_features()["avx2"]:
        pytest.skip("this processor is older still")
    chosen = "float32 and (attention-5 or rnn-6 or linear-4 or gelu-4 or conv2d-14 or conv2d-17)"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qm", "", "-pno:cacheprovider", __file__, "-k", chosen],
        env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert "6 passed" in done.stdout, done.stdout


@pytest.mark.parametrize("name", ["pool2d", "sequence_pool", "prelu", "softmax_with_cross_entropy"])
def test_a_nan_reaches_the_same_outputs(name):
    for sample in samples_of(FAST[name]):
        network = sample_network(FAST[name], sample)
        x = Run(network, fetch=["X"]).step()["X"].copy()
        x.flat[1::7] = np.nan
        feed = {key: Fed(value) for key, value in completed(network, {"X": x}).items()}
        plain, fast = (results(network, kind, "float64", feed) for kind in ("plain", "fast"))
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


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_convolutions_of_random_geometry_agree(seed):
    rng = np.random.default_rng(seed)
    size, strides, dilations, paddings = (rng.integers(1, top, 2) for top in (5, 4, 3, 4))
    (batch, groups), (channels, filters) = rng.integers(1, 4, 2), rng.integers(1, 40, 2)
    image = dilations * size + rng.integers(0, 30, 2)
    shapes = (batch, groups * channels, *image), (groups * filters, channels, *size)
    pairs = {"strides": strides, "dilations": dilations, "paddings": paddings - 1}
    attrs = {name: pair.tolist() for name, pair in pairs.items()}
    inputs = [tuple(map(int, shape)) for shape in (*shapes, shapes[1][:1])]
    sample = Sample(*inputs, groups=int(groups), **attrs)
    test_fast_kernels_agree_with_plain_ones(FAST["conv2d"], sample, "float32")
