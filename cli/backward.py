"""paddle-backward"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from rich.text import Text
from rich.tree import Tree

from ..engine.graph.descriptions import describe
from ..engine.graph.net import NetOp
from ..engine.graph.op import EMPTY, Op
from ..engine.io.drawing import dot, mermaid
from ..engine.io.files import is_same_file, require_apart
from ..engine.io.netfile import load_network, save_network, weights_beside
from ..engine.io.onnx import is_model
from ..engine.runtime.runner import check_shapes
from ..kernels.spec import Shape
from . import options
from .entry import Command, execute
from .terminal import Terminal, text

_LOCAL, _EXAMPLE = "net.json", "shared_weight"
_OTHER_FORMATS = ".onnx", ".npz", ".npy", ".safetensors"
_EXAMPLES = """\b
Examples:
  paddle-backward --dump
  paddle-backward lenet --dump --no-grad f1 --no-grad c1
  paddle-backward net.json -o step.json && paddle-run step.json
  paddle-backward mlp --format dot | dot -Tsvg > mlp.svg
"""


@click.command("paddle-backward", cls=Command, epilog=_EXAMPLES)
@options.net_argument(required=False)
@click.option("--dump", is_flag=True, help="Print the backward net. The default, without -o.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["tree", "dot", "mermaid"]),
    help="Print it as a tree, or draw forward and backward as a graph.",
)
@options.freezing
@options.output_option(
    "-o", "--output", help="Save forward plus backward as a runnable network.", may_replace=["net"]
)
@options.shaping
@options.common
def command(
    terminal: Terminal,
    net: str | None,
    dump: bool,
    form: str | None,
    no_grad: Sequence[str],
    output: Path | None,
    shapes: Mapping[str, Shape],
) -> None:
    """Generate the backward of NET: a network file, an ONNX or Paddle model, or a bundled network.

    Without NET, this takes ./net.json, or else a bundled example.
    """
    if net is None:
        net = _LOCAL if Path(_LOCAL).exists() else _EXAMPLE
        terminal.note(f"using {'./' if net == _LOCAL else 'the bundled example '}{net}")
    network = load_network(net, shapes).without_gradients(no_grad)
    if output and (is_model(Path(net)) or not is_same_file(output, Path(net))):
        for path in output, weights_beside(output):
            require_apart(path, "saving", network.files, f"what {net} is read from")
    for note in network.notes:
        terminal.note(note)
    whole = network.with_backward()
    check_shapes(whole, shapes)
    gradients = whole.net.ops[-1]

    if output:
        for path in save_network(whole, output):
            terminal.note(f"saved {path}")
        if output.suffix.lower() in _OTHER_FORMATS:
            terminal.note(f"{output} holds JSON, and not {output.suffix}; better name it .json")
    drawing = {"dot": dot, "mermaid": mermaid}[form](whole) if form in ("dot", "mermaid") else None
    if terminal.wants_json:
        report = {"network": net, "starts": network.starts, "backward": _document(gradients)}
        terminal.json(report | ({"graph": drawing} if drawing else {}))
    elif drawing:
        print(drawing, file=terminal.out.file)
    elif dump or form or not output:
        starts = ", ".join(network.starts) or "nothing: no output has a gradient"
        terminal.show(_tree(gradients, Tree(text(f"backward of {net}, from {starts}", "bold"))))


def _tree(op: Op | NetOp, node: Tree) -> Tree:
    for child in op.ops if isinstance(op, NetOp) else ():
        _tree(child, node.add(_label(child)))
    return node


def _label(op: Op | NetOp) -> Text:
    name = text(f" {op.name!r}" if op.name else "")
    if isinstance(op, NetOp):
        return text(op.type, "bold") + name if op.ops else text(f"{op.type}{name} (empty)", "dim")
    head = text(f"[generated] {op.type}", "yellow") if op.generated else text(op.type, "cyan")
    outputs = Text(", ").join(text(v, "dim" if v == EMPTY else "green") for v in op.outputs)
    return Text.assemble(head, name, text(f"({', '.join(op.reads)}) → "), outputs)


def _document(op: Op | NetOp) -> dict[str, Any]:
    if isinstance(op, NetOp):
        return {"type": "net", "name": op.name, "ops": [_document(child) for child in op.ops]}
    formats = {"input_format": op.input_format, "output_format": op.output_format}
    return describe(op) | formats | {"generated": op.generated}


def main(argv: Sequence[str] | None = None) -> int:
    return execute(command, argv)
