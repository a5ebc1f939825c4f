"""Mutated network files and feeds: every outcome is a result or a clear refusal.

MUTATIONS=20000 runs more of them.
"""

import copy
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
from support import DATA, sample_network, write_json

from paddle_netop.cli import entry
from paddle_netop.engine.check.operators.samples import samples_of
from paddle_netop.engine.io.netfile import save_network
from paddle_netop.engine.runtime import memory
from paddle_netop.kernels import registry

COUNT, PER_TEST = int(os.environ.get("MUTATIONS", 400)), 50
ODD_VALUES = [
    None,
    True,
    0,
    1,
    -1,
    2,
    3,
    7,
    0.5,
    -1e300,
    2**31 - 1,
    2**63,
    10**30,
    "",
    "@EMPTY@",
    "x@GRAD",
    "nan",
]
ODD_VALUES += [[], {}, [[]], [0], [1, 1], [None], [0, 0], "\0", "int64", "float64", "net"]
ODD_KEYS = [
    "shape",
    "value",
    "range",
    "fill",
    "offsets",
    "dtype",
    "attrs",
    "input_format",
    "loss",
    "no_grad",
    "batch",
]
ODD_TENSORS = [
    lambda a: a.T,
    lambda a: a[:0],
    lambda a: a[1:],
    lambda a: a[None],
    lambda a: a[::-1],
    lambda a: a.sum(),
    lambda a: -a,
    lambda a: a + 0.5,
    lambda a: a * np.nan,
    lambda a: a * 10**6,
    *(lambda a, t=t: a.astype(t) for t in ("?", "u1", ">f4", "c8", "U3", "O", "m8[s]")),
]


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list) and key != "value":
            yield from places(node[key])


def mutate_document(content, rng):
    spots = list(places(content))
    node, key = rng.choice(spots)
    similar = [n[k] for n, k in spots if type(n[k]) is type(node[key])]
    action = rng.randrange(8)
    if action == 0:
        del node[key]
    elif action == 1 and isinstance(node, list):
        node.insert(key, copy.deepcopy(node[key]))
    elif action == 1:
        node[rng.choice(ODD_KEYS)] = copy.deepcopy(rng.choice(ODD_VALUES))
    elif action == 2 and key == "type":
        node[key] = rng.choice(list(registry.registered()))
    elif action in (2, 3) and type(node[key]) is int:
        node[key] += rng.choice([-2, -1, 1, 2])
    else:
        node[key] = copy.deepcopy(rng.choice(similar if action < 6 else ODD_VALUES))


def damage(path, rng):
    content = bytearray(Path(path).read_bytes())
    at = rng.randrange(len(content))
    content[at : at + rng.choice([1, 1, len(content)])] = rng.randbytes(rng.randrange(2))
    Path(path).write_bytes(content)


def write_mutant(rng):
    """Gives the command that reads it."""
    source = rng.choice(sorted(DATA.glob("pytorch_nets/*.json")))
    if rng.random() < 0.3:
        tensors = dict(np.load(source.with_suffix(".feed.npz")))
        name = rng.choice(list(tensors))
        with np.errstate(all="ignore"):
            tensors[rng.choice([name] * 5 + [name[1:], f"{name}@OFFSETS"])] = rng.choice(
                ODD_TENSORS
            )(tensors.pop(name))
        rng.choice([np.savez, np.savez_compressed])("feed.npz", **tensors)
        if rng.random() < 0.4:
            damage("feed.npz", rng)
        return "paddle-run --backward --feed feed.npz", source

    backward = rng.random() < 0.7
    if rng.random() < 0.6:
        declared = rng.choice(list(registry.registered().values()))
        network, source = (
            sample_network(declared, rng.choice(samples_of(declared))),
            Path("net.json"),
        )
        save_network(network if backward else network.with_backward(), source)
    content = json.loads(source.read_text())
    for _ in range(rng.choice([1, 1, 2])):
        mutate_document(content, rng)
    write_json("net.json", content)
    if rng.random() < 0.05:
        damage("net.json", rng)
    commands = ["paddle-run --backward", "paddle-run --backward --kernels fast", "paddle-backward"]
    return rng.choice(commands) if backward else "paddle-run", "net.json"


@pytest.mark.parametrize("first", range(0, COUNT, PER_TEST))
def test_a_mutant_runs_or_is_refused(cli, first, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 1 << 28)
    for seed in range(first, first + PER_TEST):
        outcome = cli(*write_mutant(random.Random(seed)), "--json")
        context = seed, outcome.err
        assert outcome.status in (entry.SUCCESS, entry.BAD_INPUT), context
        assert ("errors" in outcome.json) == (outcome.status == entry.BAD_INPUT), context
        for problem in outcome.json.get("errors", []):
            assert problem.split(": ")[0].endswith((".json", ".npz")), context
        assert "Traceback" not in outcome.err, context
