import numpy as np
import pytest
from random_nets import interpret, random_document

from paddle_netop.engine.io.netfile import load_network, read_network, save_network
from paddle_netop.engine.runtime.runner import Run, Settings

SEEDS = range(150)


def results(network, **settings):
    run = Run(network, settings=Settings(dtype="float64", **settings))
    run.step()  # the second step finds the buffers dirty
    return run.step()


def finite_differences(content, values, name, step=1e-6):
    _, held = interpret(content, values)
    gradient = np.zeros_like(values[name])
    for index in np.ndindex(gradient.shape):
        nudge = np.zeros_like(gradient)
        nudge[index] = step
        up, down = (
            interpret(content, values | {name: values[name] + d}, held)[0] for d in (nudge, -nudge)
        )
        gradient[index] = (up - down) / (2 * step)
    return gradient


@pytest.mark.parametrize("seed", SEEDS)
def test_backward_agrees_with_finite_differences(seed):
    content = random_document(seed)
    network = read_network(content, "random")
    scope = Run(network, settings=Settings(dtype="float64")).program.scope
    values = {name: scope[name] for name in content["variables"]}
    actual = results(network.with_backward())
    assert actual["loss"][0] == pytest.approx(interpret(content, values)[0], abs=1e-12)
    for name in values:
        expected = finite_differences(content, values, name)
        np.testing.assert_allclose(actual.get(f"{name}@GRAD", 0), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_optimising_and_saving_change_nothing(seed, tmp_path):
    whole = read_network(random_document(seed), "random").with_backward()
    save_network(whole, tmp_path / "step.json")
    expected = results(whole, optimize=False, kernels="plain")
    for actual in (
        results(whole),
        results(whole, kernels="fast"),
        results(load_network(tmp_path / "step.json")),
    ):
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            np.testing.assert_allclose(actual[name], value, rtol=1e-12, atol=1e-13, err_msg=name)


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_any_variable_can_be_fetched_from_an_optimised_run(seed):
    whole = read_network(random_document(seed), "random").with_backward()
    everything = Run(whole, settings=Settings(optimize=False), fetch=["*"]).step()
    for name, expected in everything.items():
        np.testing.assert_allclose(
            Run(whole, fetch=[name]).step()[name], expected, rtol=1e-5, atol=1e-6
        )
