"""A fused net against the same net as it is written."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import document, op, write_json

from paddle_netop.engine import InputError
from paddle_netop.engine.io.netfile import read_network
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings

LATER = np.triu(np.ones((5, 5), int), 1)
CONSTANTS = {
    **{"zero": 0.0, "one": 1.0, "two": 2.0, "half": 0.5, "root": -0.5, "eps": 0.01},
    **{"lowest": "-inf", "low": -1e9, "mild": -2.0},
    "causal": [["-inf" if is_later else 0 for is_later in row] for row in LATER],
    "window": (-1e9 * (LATER + np.tril(np.ones((5, 5)), -3))).tolist(),
}
VARIABLES = {
    **{name: [2, 3, 5, 5] for name in "xyz"},
    **{"shared": [2, 1, 5, 5], "w": [5, 5], "g": [5], "b": [5], "filters": [3, 3, 3, 3]},
    **{"gain": [3], "shift": [3], "mean": [3], "variance": {"shape": [3], "range": [0.5, 2]}},
    **{name: {"value": value} for name, value in CONSTANTS.items()},
    "later": {"value": LATER.tolist(), "dtype": "int64"},
    "hole": {"value": [0, 0, 1, 0, 0], "dtype": "int64"},
    "picks": {"shape": [2, 3, 5, 1], "dtype": "int64", "range": [0, 5]},
    "padding": {"value": [[[[0, 0, 0, 1, 1]]], [[[1] * 5]]], "dtype": "int64"},
}
SHORT = {name: f"elementwise_{name}" for name in ("add", "sub", "mul", "div", "pow", "max")}
ATTRS = {
    "rows": {"axes": [-1], "keep_dims": True},
    "columns": {"axes": [-2], "keep_dims": True},
    "last": {"axes": [0, 1, 3, 2]},
    "nan": {"relation": "not_equal"},
    "same": {"paddings": [1, 1]},
    "stored": {"is_test": True},
    "six": {"min": 0.0, "max": 0.6},
    "third": {"scale": 1 / 3},
    "copy": {"shape": [2, 3, 5, 5]},
    "head": {"axes": [3], "starts": [0], "ends": [2]},
    "tail": {"axes": [3], "starts": [2], "ends": [None]},
    "wide": {"axis": 3},
}
SCORES = "t = transpose:last y; s = matmul x t"
MIXED = "p = softmax m; out = matmul p z"
FILLED = "fill_zeros_like where attention"
RMS = "q = pow c two; v = reduce_mean:rows q; e = add v eps"
PATTERNS = {
    "h = div x two; e = erf h; a = add e one; m = mul x a; out = mul m half": "elementwise_chain",
    "s = sigmoid x; h = mul x s; out = mul h y": "elementwise_chain",
    "a = add x b; r = add y a; out = relu r": "add_activation",
    "a = add x b; out = sub a y": "elementwise_add elementwise_sub",
    f"c = reshape:copy x; {RMS}; r = sqrt e; i = div one r; n = mul c i; out = mul n g": "rms_norm",
    f"c = reshape:copy x; {RMS}; i = pow e root; out = mul i c": "rms_norm",
    f"u = reduce_mean:rows x; c = sub x u; {RMS}; r = sqrt e; n = div c r; h = mul n g; "
    "out = add h b": "layer_norm",
    f"u = reduce_mean:columns x; c = sub x u; {RMS}; r = sqrt e; out = div c r": (
        "reduce_mean elementwise_sub rms_norm"
    ),
    "t = reduce_max:rows x; d = sub x t; e = exp d; s = reduce_sum:rows e; "
    "out = div e s": "softmax",
    "l = log_softmax x; p = gather_elements l picks; out = add p y": (
        "reshape reshape softmax_with_cross_entropy scale reshape elementwise_add"
    ),
    "t = transpose w; h = matmul x t; out = add b h": "linear",
    "c = conv2d:same x filters; n = batch_norm:stored c gain shift mean variance; "
    "out = hardtanh:six n": "fold_batch_norm conv2d reshape add_activation",
    "r = relu x; a = add r zero; out = clip:six a": "elementwise_chain",
    f"{SCORES}; d = mul g w; h = add s d; o = sub one b; f = mul o mild; m = add h f; {MIXED}": (
        "elementwise_chain elementwise_chain attention"
    ),
    "a = slice:head x; c = slice:tail x; out = concat:wide c a": "split concat",
    f"{SCORES}; m = scale:third s; {MIXED}": "attention",
    f"{SCORES}; h = div s two; m = add causal h; {MIXED}": "attention",
    f"{SCORES}; h = add s w; m = mul h half; {MIXED}": "scale attention",
    f"{SCORES}; m = sub s w; {MIXED}": "scale attention",
    f"{SCORES}; top = reduce_max:rows s; m = sub s top; {MIXED}": "attention",
    f"{SCORES}; h = add s causal; m = where hole lowest h; {MIXED}": FILLED,
    f"{SCORES}; h = add s w; m = where hole lowest h; {MIXED}": "where attention",
    f"u = reduce_mean:rows x; again = reduce_mean:rows x; d = sub x u; c = sub x again; {RMS}; "
    "r = sqrt e; out = div d r": "layer_norm",
    f"{SCORES}; m = add s window; {MIXED}": "attention",
    f"{SCORES}; m = where later low s; {MIXED}": "attention",
    f"{SCORES}; m = where later mild s; {MIXED}": FILLED,
    f"{SCORES}; m = where padding low s; {MIXED}": FILLED,
    f"{SCORES}; h = where padding low s; m = add h causal; {MIXED}": (FILLED),
    f"{SCORES}; h = add s causal; m = where padding low h; {MIXED}": (
        "matmul elementwise_add where softmax matmul"
    ),
    f"{SCORES}; h = add s w; m = add h causal; p = softmax m; n = compare:nan p p; "
    "safe = where n zero p; out = matmul safe z": "attention",
    f"h = mul x half; t = transpose:last shared; m = matmul h t; {MIXED}": "expand attention",
}


def parsed(text):
    """Lines such as "y = kind:attrs x w", with ; between them."""
    for line in text.split(";"):
        output, _, head, *inputs = line.split()
        kind, _, attrs = head.partition(":")
        yield op(SHORT.get(kind, kind), inputs, [output], **ATTRS.get(attrs, {}))


def content(text, frozen=()):
    return document(VARIABLES, list(parsed(text)), no_grad=[*CONSTANTS, *frozen])


def assert_same_when_fused(text, fetch=(), frozen=(), feed=None, kernels="plain"):
    """Gives the types of the forward ops that ran."""
    whole = read_network(content(text, frozen), "net").with_backward()
    feed = dict(feed or {})
    for name, value in Run(whole, fetch=list(whole.seeded.values())).step().items():
        feed[f"{name}@GRAD"] = Fed(np.random.default_rng(0).normal(size=value.shape))
    expected = Run(whole, feed, Settings(dtype="float64", optimize=False), fetch).step()
    run = Run(whole, feed, Settings(dtype="float64", kernels=kernels), fetch)
    run.step()  # the second step finds the buffers dirty
    found = run.step()
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, 1e-9, 1e-10, err_msg=name)
    ops = (call.op for call in run.program.calls)
    return " ".join(o.type for o in ops if not (o.is_grad or o.generated or o.type == "transpose"))


@pytest.mark.parametrize("kernels", ["plain", "fast"])
@pytest.mark.parametrize("text", PATTERNS)
def test_each_pattern(text, kernels):
    assert assert_same_when_fused(text, kernels=kernels) == PATTERNS[text]


def random_text(seed):
    """Patterns and single ops in a row, whose inner values others may read too."""
    rng, lines, names = np.random.default_rng(seed), [], ["x", "y", "z"]
    singles = [f"out = {kind} x" for kind in ("tanh", "sigmoid", "relu", "gelu", "abs", "clip:six")]
    singles += (f"out = {kind} x {y}" for kind in ("add", "sub", "mul", "max") for y in "ygw")
    for number in range(rng.integers(3, 8)):
        text = rng.choice(singles if rng.random() < 0.6 else list(PATTERNS))
        renamed = {"x": names[-1], "y": rng.choice(names), "z": rng.choice(names)}
        for line in text.split(";"):
            output, _, head, *inputs = line.split()
            inputs = [renamed.get(name, name) for name in inputs]
            renamed[output] = f"{output}{number}"
            lines.append(" ".join([renamed[output], "=", head, *inputs]))
            if head in ("softmax", "sigmoid", "matmul", "transpose:last") and "shared" not in line:
                names.append(renamed[output])
        names.append(renamed["out"])
    return "; ".join(lines), [line.split()[0] for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(150))
def test_random_nets(seed):
    (text, written), rng = random_text(seed), np.random.default_rng([1, seed])
    frozen = [name for name in [*"xyzgb", *written[:-1]] if rng.random() < 0.05]
    known = read_network(content(text, frozen), "net").with_backward()
    more = [name for name in known.tensors if rng.random() < 0.03 and "RENAME" not in name]
    kernels = "fast" if seed < 15 else "plain"
    assert_same_when_fused(text, [*known.results(), *more], frozen, kernels=kernels)


SWAPS = [
    ["add", "sub", "mul", "div", "max"],
    ["tanh", "relu", "exp", "sqrt", "clip:six", "hardtanh:six", "softplus", "scale:third"],
    [f"reduce_{kind}:{axes}" for kind in ("sum", "mean", "max") for axes in ("rows", "columns")],
    ["softmax", "log_softmax"],
    [*CONSTANTS, "w", "g", "b", "shared", "y"],
    ["later", "hole", "padding"],
]
MASKINGS = [
    *(f"m = where {hidden} {fill} m" for hidden in SWAPS[-1] for fill in ("lowest", "low")),
    *(f"m = add m {term}" for term in ("causal", "window", "w", "g", "shared")),
    *("m = mul m half", "d = mul g w; m = add m d", "d = sub one b; d = mul d low; m = add m d"),
]


def near_miss(rng):
    """A pattern, or scores that are masked at random, with an op or an operand changed."""
    text = rng.choice(list(PATTERNS))
    if rng.random() < 0.5:
        maskings = "; ".join(rng.choice(MASKINGS, rng.integers(1, 4)))
        text = f"t = transpose:last y; m = matmul x t; {maskings}; {MIXED}"
    words = text.replace(";", " ;").split()
    for place in rng.integers(len(words) - 1, size=rng.integers(5)):
        for swaps in SWAPS:
            if words[place] in swaps and words[place + 1] != "=":
                words[place] = rng.choice(swaps)
    return " ".join(words)


@pytest.mark.parametrize("seed", range(30))
def test_near_misses_are_never_refused_and_gain_no_nan(seed):
    rng = np.random.default_rng(seed)
    for trial in range(12):
        text, feed = near_miss(rng), {name: rng.normal(size=VARIABLES["x"]) for name in "xyz"}
        if is_spoilt := rng.random() < 0.3:
            feed[rng.choice(list(feed))].flat[rng.integers(150)] = rng.choice([np.nan, np.inf, 0])
        feed |= {name: rng.normal(size=VARIABLES[name]) for name in ("shared", *"wgb")}
        feed = {name: Fed(value) for name, value in feed.items()}
        whole = read_network(content(text), "net").with_backward()
        try:
            expected = Run(whole, feed, Settings(dtype="float64", optimize=False)).step()
        except InputError:
            continue
        found = Run(whole, feed, Settings(dtype="float64", kernels="plain" if trial else "fast"))
        for name, value in found.step().items():
            finite = np.isfinite(expected[name])
            assert not np.isnan(value[~np.isnan(expected[name])]).any(), (text, name)
            if not is_spoilt:
                np.testing.assert_allclose(value[finite], expected[name][finite], 1e-5, 1e-5)


@pytest.mark.parametrize("kernels", ["plain", "fast"])
def test_a_query_that_sees_no_key_leaves_the_other_gradients_finite(kernels):
    whole = read_network(content(f"{SCORES}; m = where padding lowest s; {MIXED}"), "net")
    run = Run(whole.with_backward(), settings=Settings(kernels=kernels))
    assert "attention" in (call.op.type for call in run.program.calls)
    assert not run.step()["x@GRAD"][1].any() and not run.step()["y@GRAD"][1].any()


TWO_CHAINS = "s = sigmoid x; h = mul x s; p = matmul h w; e = exp p; out = mul e y"


@pytest.mark.parametrize(
    "asked", [{"fetch": ["out", "s"]}, {"fetch": ["out", "s@GRAD"]}, {"frozen": ["s"]}]
)
def test_a_value_that_is_asked_for_blocks_only_its_own_fusion(asked):
    kinds = assert_same_when_fused(TWO_CHAINS, **asked)
    assert kinds == "sigmoid elementwise_mul matmul elementwise_chain"


def test_an_empty_mask():
    variables = {"x": [0, 4], "y": [4, 3], "z": [3, 2], "mask": {"shape": [0, 3], "fill": 0}}
    ops = list(parsed(f"s = matmul x y; m = add s mask; {MIXED}"))
    network = read_network(document(variables, ops, no_grad=["mask"]), "net")
    assert Run(network).step()["out"].shape == (0, 2)


def test_the_parts_of_a_gradient_can_be_fetched():
    assert "chain" not in assert_same_when_fused(TWO_CHAINS, ["x@GRAD@RENAME*"])


def test_a_constant_that_is_fed_is_no_longer_what_the_file_says():
    text = f"{SCORES}; h = div s two; m = add causal h; {MIXED}"
    assert_same_when_fused(text, feed={"causal": Fed(np.eye(5))})
    assert_same_when_fused(text, feed={"two": Fed(np.array(7.0))})


def test_a_plugins_kernel_is_never_fused_away(cli):
    write_json("net.json", content(TWO_CHAINS))
    Path("wrong.py").write_text("""
from paddle_netop.kernels import operator

@operator(replace=True)
def sigmoid(x, *, xp):
    return 1 / (1 + xp.exp(-x))

@sigmoid.backward
def sigmoid_grad(x, dy):
    return dy / 4
""")
    assert cli("paddle-gradcheck net net.json --only end-to-end").status == 0
    assert cli("paddle-gradcheck net net.json --only end-to-end --plugin wrong.py").status == 1


def test_a_nan_is_blamed_on_the_op_that_the_user_wrote(cli):
    write_json("net.json", content("h = tanh x; l = log h; out = mul l y"))
    assert "ops[1] log: made the first NaN" in cli("paddle-run net.json").err


@pytest.mark.parametrize("kernels", ["plain", "fast"])
def test_attention_takes_memory_linear_in_the_length(kernels):
    def peak(length):
        places = {"value": list(range(length)), "dtype": "int64"}
        variables = {name: [1, 1, length, 4] for name in "xyz"}
        variables |= {"i": places, "lowest": {"value": "-inf"}}
        ops = [
            op("reshape", "i", "rows", shape=[-1, 1]),
            op("compare", "rows i", "later", relation="less"),
            *parsed(f"{SCORES}; m = where later lowest s; {MIXED}"),
        ]
        whole = read_network(document(variables, ops, no_grad=["lowest"]), "net").with_backward()
        tracemalloc.start()
        try:
            Run(whole, settings=Settings(kernels=kernels)).step()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(64)
    assert peak(4096) < min(2.2 * peak(2048), 2 * 4096**2)
