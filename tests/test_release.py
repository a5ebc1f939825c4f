"""A program written against a release keeps working, and the files that it wrote keep opening.

Each folder in data/release holds one release: files that it wrote, the values that it got from
them, and surface.json, which lists facts about each function, command, operator and JSON object.
Today's code may add facts, but it may not lose one, nor require anything more. In a fact,
`2:seed=0` is the argument at position 2 with its default, and a final `!` marks what is required.

To record a new release, raise the version, install it, and commit the folder that this writes:

    .venv/bin/pytest tests/test_release.py -o python_functions=record_release

The folders of earlier releases stay as they are.
"""

import dataclasses
import inspect
import json
import shlex
import shutil
from collections import defaultdict
from importlib import import_module, metadata
from pathlib import Path

import numpy as np
import pytest

from paddle_netop import engine, kernels

DATA = Path(__file__).parent / "data"
RELEASES = sorted(path.parent for path in DATA.glob("release/*/surface.json"))
WRONG_PRELU = f"--plugin {shlex.quote(str(DATA / 'prelu_by_output.py'))}"
REQUIRED = "!"

# Its backward has a nested net, a generated sum and generated zeros.
NET = {
    "format": 1,
    "variables": {
        "x": {"shape": [None, 4]},
        "label": {"shape": [None], "dtype": "int64", "range": [0, 3]},
        "w": {"shape": [4, 4], "parameter": True},
        "b": {"shape": [4], "parameter": True},
    },
    "ops": [
        {
            "type": "fc",
            "inputs": ["x", "w", "b"],
            "outputs": ["h"],
            "attrs": {"input_format": [0, 1, 2, 3]},
        },
        {"type": "mul", "inputs": ["h", "w"], "outputs": ["y"]},
        {
            "type": "split",
            "inputs": ["y"],
            "outputs": ["logits", "spare"],
            "attrs": {"axis": 1, "sections": [3, 1]},
        },
        {"type": "softmax_with_cross_entropy", "inputs": ["logits", "label"], "outputs": ["cost"]},
        {"type": "mean", "inputs": ["cost"], "outputs": ["loss"]},
    ],
    "loss": "loss",
}
SINE = """import numpy as np
inputs, forward, backward = [np.linspace(-2, 2, 6)], np.sin, lambda x, dy: dy * np.cos(x)
"""
# Plain kernels, because compiling the fast ones would take most of the time.
TRAIN = "paddle-run net.json --train --feed examples.npz --epochs 2 --kernels plain"
JSON_COMMANDS = {
    "run": "paddle-run net.json",
    "run --profile": "paddle-run net.json --profile",
    "run --repeat": "paddle-run net.json --repeat 2 --kernels plain",
    "run --train": f"{TRAIN} --eval examples.npz",
    "run --describe": "paddle-run --describe",
    "run --describe OP": "paddle-run --describe prelu",
    "run --list-devices": "paddle-run --list-devices",
    "run, bad input": "paddle-run missing.json",
    "backward": "paddle-backward net.json",
    "backward --format": "paddle-backward net.json --format dot",
    "gradcheck op": "paddle-gradcheck op tanh",
    "gradcheck net": "paddle-gradcheck net net.json --batch 2",
    "gradcheck fn": "paddle-gradcheck fn sine.py",
    "gradcheck --compare": "paddle-gradcheck op tanh --compare cpu,cpu --kernels plain",
    "gradcheck op, failing": f"paddle-gradcheck op prelu {WRONG_PRELU}",
}
SAVED_RUNS = {
    "trained": "net.json --feed trained.npz --feed examples.npz",
    "step": "step.json --feed trained.npz --feed examples.npz",
    "imported": "imported.json --feed examples.npz",
}


def write_inputs():
    Path("net.json").write_text(json.dumps(NET) + "\n")
    Path("sine.py").write_text(SINE)
    np.savez("examples.npz", x=np.sin(np.arange(24.0)).reshape(6, 4), label=np.arange(6) % 3)


def parameter_facts(function):
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{position}:*" if p.kind is p.VAR_POSITIONAL else "**"
            continue
        place = {p.POSITIONAL_ONLY: f"{position}/", p.KEYWORD_ONLY: ""}.get(p.kind, f"{position}:")
        yield place + p.name + (REQUIRED if p.default is p.empty else f"={p.default!r}")


def documented_members():
    """An object of each public class, and what the manual says that it has."""
    op = engine.create_op({"type": "tanh", "inputs": ["x"], "outputs": ["y"]})
    declared = op.operator
    return {
        "Op": (op, "type attrs name input output inputs outputs input_format output_format"),
        "NetOp": (engine.NetOp(), "append insert seal ops inputs outputs temporaries"),
        "Network": (engine.load_network("net.json"), "variables net loss no_grad"),
        "Operator": (declared, "shape backward fast fast_backward"),
        "Sequences": (kernels.Sequences(*[np.zeros(1)] * 4), "offsets lengths owner filled"),
        "Spec": (
            kernels.Spec((1,), np.dtype(float)),
            "shape dtype offsets ndim size with_shape with_row_shape",
        ),
    }


def python_surface(_cli):
    for module in engine, kernels:
        yield module.__name__, module.__all__
        for name in module.__all__:
            value = getattr(module, name)
            if value is engine.assert_gradients and "0:*" in parameter_facts(value):
                value = engine.gradcheck  # to which it hands its arguments
            if name in ("Report", "UserCodeError", "Verdict"):
                continue  # a user gets these, and never makes one
            if callable(value) and value.__module__.startswith("paddle_netop"):
                yield f"{name}()", parameter_facts(value)
    yield "Verdict", [f"{verdict.name}={verdict}" for verdict in engine.Verdict]
    yield "InputError is", [base.__name__ for base in engine.InputError.__mro__]
    for kind, (instance, names) in documented_members().items():
        for name in filter(lambda name: hasattr(instance, name), names.split()):
            yield kind, [name]
            if callable(member := getattr(instance, name)):
                yield f"{kind}.{name}()", parameter_facts(member)


def nested_keys(place, value):
    """The keys of each dictionary within `value` and, with a dot, the fields of each dataclass."""
    if dataclasses.is_dataclass(value):
        value = {f".{name}": getattr(value, name) for name in dataclasses.asdict(value)}
    if isinstance(value, dict):
        yield place, value
        for key, entry in value.items():
            yield from nested_keys(f"{place} > {key}", entry)
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from nested_keys(f"{place}[]", entry)


def report_surface(_cli):
    def inputs(rows):
        return [np.linspace(-2, 2, rows * 4).reshape(rows, 4)]

    reports = {
        "passing sweep": engine.gradcheck(np.sin, inputs, lambda x, dy: dy * np.cos(x), sweep=[3]),
        "failing": engine.gradcheck(np.sin, inputs(3), lambda x, dy: dy * np.cos(x) * (x > 0)),
    }
    for name, report in reports.items():
        yield name, [f"verdict={report.verdict}", f"bool={bool(report)}"]
        yield from nested_keys(name, report)


def flag_facts(option):
    if option["is_flag"]:
        yield from option["opts"] + option["secondary_opts"]
        return
    default = REQUIRED if option["required"] else f"={option['default']}"
    for flag in option["opts"]:
        yield flag + default
        yield from (f"{flag} {choice}" for choice in option["type"].get("choices", ()))
        if option["multiple"]:
            yield f"{flag} repeats"


def command_facts(name, command):
    parameters = [parameter.to_info_dict() for parameter in command.params]
    for position, p in enumerate(p for p in parameters if p["param_type_name"] == "argument"):
        yield name, [f"{position}:{'many' if p['nargs'] < 0 else 'one'}{REQUIRED * p['required']}"]
    yield from ((name, flag_facts(p)) for p in parameters if p["param_type_name"] == "option")
    for word, subcommand in getattr(command, "commands", {}).items():
        yield name, [word]
        yield from command_facts(f"{name} {word}", subcommand)


def command_surface(_cli):
    for name in "run", "backward", "gradcheck":
        yield from command_facts(
            f"paddle-{name}", import_module(f"paddle_netop.cli.{name}").command
        )


def operator_facts(entry):
    for side in "inputs", "outputs":
        for position, slot in enumerate(entry[side]):
            fact = " ".join([f"{side[:-4]}{position}:{slot['name']}", *slot["traits"]])
            yield fact if "optional" in slot["traits"] else fact + REQUIRED
    for attribute in entry["attributes"]:
        name, choices = attribute["name"], attribute["type"].split(" or ")
        yield name + (f"={attribute['default']!r}" if "default" in attribute else REQUIRED)
        yield from (f"{name} {word}" for word in choices if len(choices) > 1 and " " not in word)


def operator_surface(cli):
    for entry in cli("paddle-run --describe --json").json["operators"]:
        for name in entry["type"], *entry["aliases"]:
            yield name, operator_facts(entry)


def json_surface(cli):
    for name, line in JSON_COMMANDS.items():
        outcome = cli(line, "--json")
        yield name, [f"status={outcome.status}"]
        yield from nested_keys(name, outcome.json)


# The last loads a plugin, which stays for the rest of a test.
SURFACES = {
    "python": python_surface,
    "reports": report_surface,
    "commands": command_surface,
    "operators": operator_surface,
    "json": json_surface,
}


def todays_facts(part, cli):
    write_inputs()
    facts = defaultdict(list)
    for subject, found in SURFACES[part](cli):
        facts[subject] = list(dict.fromkeys([*facts[subject], *found]))
    return facts


def broken_promises(released, today):
    for subject, facts in released.items():
        current = today.get(subject, [])
        yield from (f"{subject}: lost {fact}" for fact in facts if fact not in current)
        required = (fact for fact in current if fact.endswith(REQUIRED))
        yield from (f"{subject}: now requires {fact}" for fact in required if fact not in facts)


def run_saved(cli, name, output):
    outcome = cli(f"paddle-run {SAVED_RUNS[name]} --dtype float64 --save", output)
    assert outcome.status == 0, outcome.err


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    """A copy of a release's folder, where `cli` runs."""
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def test_a_release_is_recorded():
    assert RELEASES


@pytest.mark.parametrize("part", SURFACES)
def test_the_surface_only_grows(cli, release, part):
    released = json.loads((release / "surface.json").read_text())[part]
    broken = list(broken_promises(released, todays_facts(part, cli)))
    assert not broken, "\n".join(broken)


def test_what_a_check_gives_or_raises_has_a_public_type():
    report = engine.gradcheck(np.sin, [np.ones(3)], lambda x, dy: dy * np.cos(x))
    assert isinstance(report, engine.Report) and report.verdict is engine.Verdict.PASS
    with pytest.raises(engine.UserCodeError):
        engine.gradcheck(lambda x: 1 / 0, [np.ones(3)], lambda x, dy: dy)


def test_assert_gradients_takes_the_arguments_of_gradcheck():
    arguments = np.sin, [np.linspace(-2, 2, 6)], lambda x, dy: dy * np.cos(x), 1
    parameters = inspect.signature(engine.gradcheck).parameters.values()
    options = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    assert engine.assert_gradients(*arguments, **options) == engine.gradcheck(*arguments, **options)
    assert inspect.signature(engine.assert_gradients) == inspect.signature(engine.gradcheck)


@pytest.mark.parametrize("name", SAVED_RUNS)
def test_saved_files_give_the_same_values(cli, release, name):
    run_saved(cli, name, "today.npz")
    with np.load("today.npz") as today, np.load(release / f"{name}.expected.npz") as expected:
        for key, value in expected.items():
            np.testing.assert_allclose(today[key], value, 0, 1e-12, err_msg=key, strict=True)


@pytest.mark.usefixtures("release")
@pytest.mark.parametrize(
    ("plugin", "verdict"), [("", "pass"), (WRONG_PRELU, "fail")], ids=["right", "wrong"]
)
def test_a_saved_failure_gives_the_same_verdict(cli, plugin, verdict):
    outcome = cli(f"paddle-gradcheck net repro.json --feed repro.npz --json {plugin}")
    assert outcome.json["verdict"] == verdict


def write_onnx_model(path):
    import onnx

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        tiny (float[6, 4] x) => (float[6, 2] y)
        <float[4, 2] w = {0.5, -0.25, 0.75, 0.125, -1, 0.375, 0.25, -0.5}, float[2] b = {0.5, -1}>
        { h = Gemm(x, w, b)  y = Tanh(h) }
    """)
    onnx.save(model, path)


def surface_text(surface):
    """JSON with a line for each subject."""
    parts = (
        f'"{part}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in facts.items())
        for part, facts in surface.items()
    )
    return "{\n" + "\n},\n".join(parts) + "\n}\n}\n"


def record_release(cli):
    folder = DATA / "release" / metadata.version("paddle-netop")
    assert not folder.exists(), "this version is recorded already"
    write_inputs()
    write_onnx_model("model.onnx")
    assert cli(f"{TRAIN} --save trained.npz").status == 0
    assert cli("paddle-backward net.json -o step.json").status == 0
    assert cli("paddle-backward model.onnx -o imported.json").status == 0
    for name in SAVED_RUNS:
        run_saved(cli, name, f"{name}.expected.npz")
    Path("surface.json").write_text(surface_text({p: todays_facts(p, cli) for p in SURFACES}))

    assert cli(f"paddle-gradcheck op prelu {WRONG_PRELU} --repro failures").status == 1
    first = min(Path("failures").glob("*.json"))
    first.with_suffix(".npz").rename("repro.npz")
    first.rename("repro.json")

    folder.mkdir(parents=True)
    for path in *Path().glob("*.json"), *Path().glob("*.npz"):
        shutil.copy(path, folder)
