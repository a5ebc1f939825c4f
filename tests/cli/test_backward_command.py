import json
import re
from pathlib import Path

from support import document, op, write_json


def test_without_a_net_it_says_which_it_took(cli):
    example = cli("paddle-backward --dump")
    assert "bundled example shared_weight" in example.err
    write_json("net.json", document({"x": [2]}, [op("exp", "x", "y")]))
    local = cli("paddle-backward --dump")
    assert "./net.json" in local.err
    assert "exp_grad(y, y@GRAD) → x@GRAD" in local.out


def test_the_tree_marks_generated_ops(cli):
    out = cli("paddle-backward shared_weight --dump").out
    assert re.findall(r"\[generated\] (\w+)", out) == ["fill_zeros_like", "add"]
    assert max(map(len, out.splitlines())) <= 80


def test_no_grad_freezes_a_variable(cli):
    ops = cli("paddle-backward shared_weight --no-grad w --json").json["backward"]["ops"]
    assert [entry["type"] for entry in ops] == [
        "mean_grad",
        "fill_zeros_like",
        "split_grad",
        "mul_grad",
        "net",
    ]
    assert ops[3]["outputs"] == {"X@GRAD": "h@GRAD", "Y@GRAD": "@EMPTY@"}
    assert ops[3]["input_format"] == [0, 1, 2, 3, 4]


def test_the_saved_file_seeds_the_loss_and_is_not_differentiated_again(cli):
    assert cli("paddle-backward shared_weight -o step.json").out == ""
    saved = json.loads(Path("step.json").read_text())
    assert "loss" not in saved
    assert saved["ops"][-2] == {
        "type": "fill_ones_like",
        "inputs": {"X": "loss"},
        "outputs": {"Out": "loss@GRAD"},
    }
    again = cli("paddle-backward step.json")
    assert again.status == 2
    assert "cannot be differentiated again" in again.err


def test_graphs_join_forward_and_backward(cli):
    write_json("net.json", document({"x": [2]}, [op("exp", "x", "y")]))
    dot, mermaid = (
        cli(f"paddle-backward net.json --format {form}").out for form in ("dot", "mermaid")
    )
    edges = [
        ("v0", "op0"),
        ("op0", "op1"),
        ("op0", "op2"),
        ("op1", "op2"),
        ("op0", "out0"),
        ("op2", "out1"),
    ]
    assert re.findall(r"(\w+) -> (\w+)", dot) == edges
    assert re.findall(r"(\w+) -->\S* (\w+)", mermaid) == edges
    assert 'op2 [label="exp_grad"' in dot
