"""scripts/generate_expected.py gives the values that are committed beside each net."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.frameworks

ROOT = Path(__file__).parents[1]
NETS = sorted((ROOT / "tests" / "data" / "pytorch_nets").glob("*.json"))
each_net = pytest.mark.parametrize("net", NETS, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def generator():
    pytest.importorskip("torch")  # here, so that a run which leaves these tests out never loads it
    return runpy.run_path(str(ROOT / "scripts" / "generate_expected.py"))


def assert_holds(actual, path):
    with np.load(path) as expected:
        assert set(actual) == set(expected)
        for name, value in expected.items():
            np.testing.assert_allclose(actual[name], value, 0, 1e-12, err_msg=name, strict=True)


def test_there_are_nets():
    assert NETS


@each_net
def test_the_committed_values_are_reproduced(generator, net):
    with np.load(net.with_suffix(".feed.npz")) as feed:
        actual = generator["expected_values"](json.loads(net.read_text(encoding="utf-8")), feed)
    assert_holds(actual, net.with_suffix(".expected.npz"))


@each_net
def test_a_net_without_a_feed_gets_one_that_runs(generator, cli, net):
    generator["write_expected"](Path(shutil.copy(net, "net.json")))
    line = "paddle-run net.json --backward --dtype float64 --feed net.feed.npz --save out.npz"
    assert cli(line).status == 0
    with np.load("out.npz") as actual:
        results = {name: actual[name] for name in actual if name == "loss" or "@GRAD" in name}
    assert_holds(results, "net.expected.npz")
