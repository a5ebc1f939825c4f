"""Network files as people save them, and as they get them wrong."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
from support import DATA, document, op, write_json

from paddle_netop.engine.graph import limits
from paddle_netop.engine.io.netfile import bundled_networks
from paddle_netop.engine.io.schema import network_schema

VARIABLES = {"x": [2, 3], "w": [3, 4], "i": {"value": [0, 4], "dtype": "int64"}}
CLEAN = json.dumps(
    document(VARIABLES, [op("mul", "x w", "h"), op("scale", "h", "y", scale=2.0)]), indent=1
)


def refusal(cli, content, line="paddle-run"):
    Path("net.json").write_text(content if isinstance(content, str) else json.dumps(content))
    outcome = cli(line, "net.json")
    assert (outcome.status, outcome.out) == (2, "")
    assert all(line.startswith("error: net.json: ") for line in outcome.err.splitlines())
    return outcome.err


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        json.dumps(json.loads(CLEAN), sort_keys=True).encode(),
        CLEAN.replace("{", '{"$schema": "network.schema.json",', 1).encode(),
        CLEAN.replace("2.0", "2").replace("3", "3.0").replace(": 1,", ": 1.0,").encode(),
        CLEAN.replace('"h"', '"скрытый 层"').encode(),
    ],
)
def test_another_spelling_gives_the_same_result(cli, content):
    Path("clean.json").write_text(CLEAN)
    Path("сеть 网.json").write_bytes(content)
    clean, other = (
        cli("paddle-run --json", name).json["outputs"] for name in ("clean.json", "сеть 网.json")
    )
    assert other == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ('{"format": 1,\n "ops": [1,]}', "line 2, column 1[12]: JSON allows no trailing comma"),
        ('{\n  // a note\n "format": 1}', "line 2, column 3: JSON allows no comments"),
        (CLEAN[:40], "line 4"),
        (
            CLEAN.replace('"scale": 2.0', '"scale": 2, "scale": 3'),
            r"ops\[1\].attrs.scale: .* given twice",
        ),
        (CLEAN.replace("2.0", "NaN"), r"ops\[1\].attrs.scale: NaN is not JSON"),
        (CLEAN.replace('"ops"', '"Ops"'), "unknown key 'Ops'; did you mean 'ops'"),
        (
            CLEAN.replace('"dtype"', '"dtpye"'),
            "variable 'i': unknown key 'dtpye'; did you mean 'dtype'",
        ),
        (CLEAN.replace('"format": 1', '"format": 2, "new": 0'), "reads format 1, not 2"),
        (CLEAN.replace('"format": 1', '"format": "1"'), 'format: must be a number, not "1"'),
        (f"```json\n{CLEAN}\n```", "line 1, column 1: JSON allows no Markdown fence"),
        ("[]", "expected object"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(13),
)
def test_bad_json_gets_its_place_and_cause(cli, content, message):
    assert re.search(message, refusal(cli, content))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (op("tahn", "x", "y"), "unknown operator 'tahn'; did you mean 'tanh'?"),
        (
            op("prelu", {"X": "x", "alpha": "w"}, "y"),
            "prelu: unknown input slot 'alpha'; did you mean 'Alpha'?",
        ),
        (op("scale", "x", "y", scael=2), "scale: unknown attribute 'scael'; did you mean 'scale'?"),
        (
            op("prelu", "x w", "y", mode="chanel"),
            "attribute 'mode': unknown value 'chanel'; did you mean 'channel'?",
        ),
        (op("scale", "x", "y", scale="2"), "attribute 'scale': expected float, got str"),
        (op("reshape", "x", "y"), "attribute 'shape' is required"),
        (op("mul", "x", "y"), "mul: input slot 'Y' needs a variable"),
        (op("mul", "x ww", "y"), "mul: input Y: unknown variable 'ww'; did you mean 'w'?"),
        (op("tanh", "y", "y"), "'y' is read before any op writes it"),
        (op("tanh", "x w", "y"), "has 2 inputs, but only the slots X"),
        (op("mul", "w x", "y"), "mul: X [3, 4] has 4 values in a row, but Y [2, 3] has 2 rows"),
        (op("fc", {"X": "w", "W": "x"}, "y"), "fc → mul: X [3, 4]"),
        (op("tanh", "i", "y"), "input X must hold floats, but 'i' is int64"),
        (op("fc", "x w", "y"), "need an input_format"),
        (op("fc", "x w", "y", input_format=[1, 1, 2, 2]), "must start at 0"),
        (op("fc", "x w", "y", input_format=[0, 2, 1, 2]), "must never fall"),
        (op("fc", "x w", "y", input_format=[0, 1, 2, 3]), "must end at 2"),
        (op("fc", "x w", "y", input_format=[0, 1, 2]), "must have 4 entries"),
        (
            op("split", "x", "a b", sections=[2], output_format=[0, 2]),
            "gives 1 outputs in slot Out, but names 2",
        ),
        (op("split", "x", "a a", sections=[1, 1]), "writes 'a' twice"),
        (
            op("lookup_table", "w i", "y"),
            "lookup_table: 'i' holds 4 at [1], outside the range 0 to 2",
        ),
        (op("sequence_pool", "x", "y"), "has no offsets"),
        (op("prelu_grad", "x w @EMPTY@ x", "dx dw"), "Alpha must have shape [1]"),
    ],
)
def test_a_wrong_op_gets_one_message(cli, entry, message):
    (line,) = refusal(cli, document(VARIABLES, [{"type": "net", "ops": [entry]}])).splitlines()
    assert "ops[0].ops[0]" in line
    assert message in line


def test_ids_that_an_op_computes_are_validated_too(cli):
    ops = [op("reshape", "i", "j", shape=[2, 1]), op("lookup_table", "w j", "y")]
    assert "'j' holds 4 at [1, 0]" in refusal(cli, document(VARIABLES, ops))


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ({}, "needs a 'shape' or a 'value'"),
        ({"shape": [-1]}, ">= 0"),
        ({"value": [[1], [2, 3]]}, "different lengths"),
        ({"value": ["1"]}, "not a number"),
        ({"value": [1.5], "dtype": "int64"}, "holds 1.5"),
        ({"shape": [2], "range": [1, 1]}, "must rise"),
        ({"shape": [2], "range": [0, 1], "fill": 1}, "keep one"),
        ({"shape": [2], "offsets": [0, 3]}, "offsets end at 3, but there are 2 rows"),
        ({"shape": [2], "dtype": "int64"}, "no 'range' to draw from"),
    ],
)
def test_a_wrong_variable_is_named(cli, variable, message):
    problem = refusal(cli, document({"x": variable}, [op("reshape", "x", "y", shape=[-1])]))
    assert "variable 'x'" in problem
    assert message in problem


def test_independent_errors_come_together(cli):
    ops = [op("tahn", "x", "a"), op("scale", "x", "b", scael=1)]
    assert len(refusal(cli, document({"x": {"shape": "big"}}, ops)).splitlines()) == 3
    ops = [op("mul", "w x", "a"), op("tanh", "a", "b"), op("add_two", "x w", "c")]
    assert len(refusal(cli, document(VARIABLES, ops), "paddle-backward").splitlines()) == 2


def test_limits_are_stated(cli):
    entry = op("tanh", "x", "y")
    assert "at most 200,000 ops" in refusal(cli, document(VARIABLES, [{}] * (limits.MAX_OPS + 1)))
    for _ in range(limits.MAX_DEPTH):
        entry = {"type": "net", "ops": [entry]}
    assert (
        cli("paddle-run --backward", write_json("deep.json", document(VARIABLES, [entry]))).status
        == 0
    )
    assert "at most 64 deep" in refusal(cli, document(VARIABLES, [{"type": "net", "ops": [entry]}]))
    assert "limit of 64 MiB" in refusal(cli, " " * (limits.MAX_FILE_BYTES + 1))


def test_the_schema_takes_good_files_and_refuses_misspelt_ones(cli):
    validator = jsonschema.Draft202012Validator(network_schema())
    validator.check_schema(validator.schema)
    cli("paddle-backward lenet -o step.json")
    for path in [
        *bundled_networks().values(),
        *DATA.glob("pytorch_nets/*.json"),
        Path("step.json"),
    ]:
        validator.validate(json.loads(path.read_text()))
    for entry in (
        op("tahn", "x", "y"),
        op("tanh", {"x": "x"}, "y"),
        op("prelu", "x w", "y", mode="any"),
    ):
        assert not validator.is_valid(document(VARIABLES, [entry]))
