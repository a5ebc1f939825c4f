"""A network as a Graphviz or Mermaid graph: ops are nodes, and variables label the edges."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...kernels.errors import printable
from ..graph.network import Network

_COLOURS = {"variable": "#ffffff", "forward": "#dbeafe", "grad": "#dcfce7", "generated": "#fef3c7"}


@dataclass(frozen=True)
class _DrawnNode:
    id: str
    label: str
    kind: str
    edges: list[tuple[str, str]]
    """The node that each input comes from, and the edge's label."""


def dot(network: Network) -> str:
    lines = ["digraph network {", '  node [shape=box, style="filled,rounded"];']
    for node in _nodes(network):
        label, colour = _escaped(node.label, "&#"), _COLOURS[node.kind]
        lines.append(f'  {node.id} [label="{label}", fillcolor="{colour}"];')
        for source, name in node.edges:
            lines.append(f'  {source} -> {node.id} [label="{_escaped(name, "&#")}"];')
    return "\n".join([*lines, "}"])


def mermaid(network: Network) -> str:
    lines = [
        "flowchart TD",
        *(f"  classDef {kind} fill:{c},color:#000" for kind, c in _COLOURS.items()),
    ]
    for node in _nodes(network):
        lines.append(f'  {node.id}["{_escaped(node.label, "#")}"]:::{node.kind}')
        for source, name in node.edges:
            label = f'|"{_escaped(name, "#")}"|' if name else ""
            lines.append(f"  {source} -->{label} {node.id}")
    return "\n".join(lines)


def _nodes(network: Network) -> Iterator[_DrawnNode]:
    source = {name: f"v{index}" for index, name in enumerate(network.variables)}
    yield from (_DrawnNode(id, name, "variable", []) for name, id in source.items())
    for index, op in enumerate(network.net.leaves()):
        kind = "generated" if op.generated else "grad" if op.is_grad else "forward"
        edges = [(source[v], "" if v in network.variables else v) for v in op.reads]
        yield _DrawnNode(f"op{index}", f"{op.type} {op.name}".strip(), kind, edges)
        source |= dict.fromkeys(op.writes, f"op{index}")
    for index, (name, value) in enumerate(network.results().items()):
        yield _DrawnNode(f"out{index}", name, "variable", [(source[value], "")])


def _escaped(label: str, entity: str) -> str:
    """Both languages read numbered entities as plain characters, and much else as syntax."""
    shown = printable(label)
    if entity == "&#":
        shown = shown.replace("\\", "\\\\")  # Graphviz reads backslashes after entities
    return "".join(c if c.isalnum() or c in " @_./-" else f"{entity}{ord(c)};" for c in shown)
