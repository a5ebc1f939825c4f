"""Results belong to the caller, and runs share nothing: across calls, threads or a fork."""

import functools
import gc
import itertools
import os
import pkgutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

import numpy as np
import pytest
from support import op, sample_network

from paddle_netop import kernels
from paddle_netop.engine import NetOp, backward, create_op, load_network, run
from paddle_netop.engine.check.operators.samples import samples_of
from paddle_netop.engine.graph.collector import collector_paused
from paddle_netop.engine.runtime.executor import Program
from paddle_netop.engine.runtime.feed import settle_inputs
from paddle_netop.engine.runtime.runner import Run
from paddle_netop.kernels import operator, registry
from paddle_netop.kernels.concurrency import cached_property
from paddle_netop.kernels.cpu import jit, threads

OPERATORS = [name for name, declared in registry.registered().items() if name == declared.type]


def assert_apart(arrays):
    for (first, a), (second, b) in itertools.combinations(arrays.items(), 2):
        assert not np.shares_memory(a, b), (first, second)


@pytest.mark.parametrize("kind", OPERATORS)
def test_no_result_shares_memory(kind):
    for sample in samples_of(registry.find(kind)):
        network = sample_network(registry.find(kind), sample)
        inputs = settle_inputs(network, {})
        given = inputs.values(0)
        given |= {f"{k}@OFFSETS": np.array(s.offsets) for k, s in inputs.specs.items() if s.offsets}
        first, second, net = dict(given), dict(given), network.with_backward().net
        run(net, first)
        run(net, second)
        assert_apart(first | {f"{name} again": second[name] for name in net.outputs})
        assert all(first[name].flags.writeable for name in net.outputs)


def test_an_array_that_a_kernel_keeps_is_not_handed_out():
    kept = np.zeros(2)
    operator(type="keeping")(lambda x: np.add(x, 1, out=kept))
    net, first = create_op(op("keeping", "x", "y")), {"x": np.ones(2)}
    run(net, first)
    run(net, {"x": np.full(2, 5.0)})
    assert first["y"].tolist() == [2, 2]


def running_sum(step_type="scale"):
    ops = [op(step_type, "x", "same"), op("add_two", "same before", "after")]
    step = {"inputs": ["x"], "memories": [["before", "after"]], "outputs": ["after"], "ops": ops}
    loop = create_op(op("recurrent", {"X": "x", "InitialMemory": "zero"}, "y", step_net=step))
    return NetOp([loop, backward(loop)]).seal()


def assert_sums(net, x):
    scope = {"x": x, "zero": np.zeros(x.shape[1:]), "y@GRAD": x}
    run(net, scope)
    np.testing.assert_array_equal(scope["y"], x.cumsum(0))
    np.testing.assert_array_equal(scope["x@GRAD"], x[::-1].cumsum(0)[::-1])


def test_threads_that_take_each_step_together():
    barrier = threading.Barrier(3, timeout=60)

    @operator(type="meet")
    def meet(x):
        barrier.wait()
        return x

    meet.backward(lambda x, dy: dy)
    inputs = [np.arange(8.0).reshape(4, 2) * k for k in (1, -3, 7)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(functools.partial(assert_sums, running_sum("meet")), inputs))


def test_threads_share_the_fast_kernels():
    net = create_op(op("mul", "x w", "y"))

    def product(k):
        scope = {"x": np.full((300, 300), float(k)), "w": np.ones((300, 300))}
        run(net, scope)
        return np.unique(scope["y"]).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(product, range(24))) == [[300 * k] for k in range(24)]
    assert gc.isenabled()


def within_context(manager):
    def hold(pause):
        with manager():
            pause()

    return hold


def within_a_property(pause):
    type("Slow", (), {"value": cached_property(lambda self: pause())})().value  # noqa: B018


def within_the_compiler(pause):
    from numba.core import event

    @contextmanager
    def listening():
        class Listener(event.Listener):
            on_start, on_end = (lambda *_: pause()), (lambda *_: None)

        with event.install_listener("numba:compile", Listener()):
            yield

    with listening():
        jit.compiled(eval("lambda x: x + 1"))(1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "hold",
    [
        within_context(threads.one_blas_thread),
        within_context(collector_paused),
        within_a_property,
        within_the_compiler,
    ],
    ids=["product", "set-up", "property", "compiler"],
)
def test_a_child_forked_while_another_thread_is_busy(hold):
    parent, entered, forked = os.getpid(), threading.Event(), threading.Event()

    def pause():
        entered.set()
        if os.getpid() == parent:
            forked.wait(0.2)  # a fork may wait for this thread

    busy = threading.Thread(target=hold, args=[pause])
    busy.start()
    assert entered.wait(60)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            scope = {"x": np.ones((300, 300))}
            run(create_op(op("mul", "x x", "y")), scope)
            compiles = jit.compiled(eval("lambda x: x + 2"))(1) == 3
            os._exit(not (compiles and (scope["y"] == 300).all() and gc.isenabled()))
        finally:
            os._exit(2)
    forked.set()
    busy.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_step_net_keeps_no_program_once_a_run_is_over():
    def programs():
        gc.collect()
        return sum(type(entry) is Program for entry in gc.get_objects())

    net, before = running_sum(), programs()
    for width in range(1, 20):
        assert_sums(net, np.ones((2, width)))
    assert programs() <= before


def test_every_cache_of_the_kernels_is_bounded():
    # These have only so many keys.
    finite = {
        "_load_built_in",
        "_import_if_present",
        "_try_out_once",
        "_worker",
        "_crew",
        "_erf_series",
    }
    modules = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    sizes = {
        name: value.cache_info().maxsize
        for module in modules
        for name, value in vars(import_module(module.name)).items()
        if isinstance(value, type(functools.cache(len))) and value.cache_info().maxsize is None
    }
    assert sizes.keys() == finite


@pytest.mark.parametrize("net", ["mlp", "lenet"])
def test_a_programs_buffers_are_freed_without_the_cycle_collector(net):
    with collector_paused():
        finished = Run(load_network(net).with_backward())
        finished.step()
        program = weakref.ref(finished.program)
        del finished
        assert program() is None
