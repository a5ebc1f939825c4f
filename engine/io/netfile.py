"""Network files."""

import json
from collections.abc import Mapping
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec

from ...kernels.attributes import Positive
from ...kernels.errors import InputError, Problems, located, nearest, require, unknown
from ...kernels.spec import Shape
from ...kernels.variable import Variable
from ..graph.assignment import single_assignment
from ..graph.collector import collector_paused
from ..graph.descriptions import create_net, describe, read_entry
from ..graph.limits import require_within_limits
from ..graph.net import NetOp
from ..graph.network import Network
from ..graph.op import EMPTY
from ..runtime.feed import Fed
from ..runtime.runner import Settings
from .feedfile import read_tensors
from .files import replacing, save_tensors
from .jsonfile import read_json, strict

FORMAT = 1
_MAX_INLINE = 1024


class Document(msgspec.Struct):
    format: int
    variables: dict[str, Any]
    ops: list[Any]
    name: str = ""
    loss: str | None = None
    no_grad: tuple[str, ...] = ()
    batch: Positive | None = None
    weights: str | None = None
    schema: str = msgspec.field(name="$schema", default="")


def bundled_networks() -> dict[str, Path]:
    folder = Path(str(resources.files(f"{__name__.partition('.')[0]}.networks")))
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def load_network(
    net: str | Path, shapes: Mapping[str, Shape] | None = None, batch: int | None = None
) -> Network:
    """Read a file, or else the bundled network of that name.

    An ONNX model's shape arithmetic is folded now, so it needs its inputs' sizes.
    """
    path, bundled = Path(net), bundled_networks()
    with located(net):
        if str(net) in bundled and not path.is_file():
            path = bundled[str(net)]
        elif not path.exists():
            close = nearest(path.stem, bundled)
            hint = f"did you mean {close!r}?" if close else f"those are {', '.join(bundled)}"
            raise InputError(f"no such file, and no bundled network; {hint}")
        if path.suffix.lower() == ".onnx":
            from .onnx import import_onnx  # onnx is an extra, and slow to import

            return import_onnx(path, shapes or {}, batch)
        document = read_json(path)
    return read_network(document, str(net), path.parent)


def load_for(net: str, feed: Mapping[str, Fed], settings: Settings) -> Network:
    shapes = {name: fed.array.shape for name, fed in feed.items()}
    return load_network(net, {**settings.shapes, **shapes}, settings.batch)


@collector_paused()
def read_network(content: Any, source: str, folder: Path = Path()) -> Network:
    """The network that a parsed file describes."""
    with located(source):
        version = content.get("format", FORMAT) if isinstance(content, dict) else FORMAT
        require(version == FORMAT, f"format: this version reads format {FORMAT}, not {version!r}")
        document = read_entry(content, Document)
        require_within_limits(document.ops)
        require(document.ops, "ops: there are none")

        problems, variables = Problems(), {}
        for name, entry in document.variables.items():
            with problems.at(f"variable {name!r}"):
                require(name not in ("", EMPTY), "this name is reserved")
                variables[name] = read_entry(entry, Variable).validated()
        with problems.at():
            net = create_net(document.ops)
            _require_inputs(net, list(document.variables))
        problems.raise_any()

        net = single_assignment(net, variables)
        network = Network(
            source, variables, net, document.loss, document.no_grad, document.name, document.batch
        )
        network.validate()
        if document.weights is not None:
            with located("weights"):
                return _with_weights(network, folder, document.weights)
    return network


def save_network(network: Network, path: Path) -> list[Path]:
    """Gives the files written: a model's weights go in an archive beside it."""
    large = {
        name: variable.value
        for name, variable in network.variables.items()
        if network.imported and variable.value is not None
        if variable.parameter or variable.value.size > _MAX_INLINE
    }
    archive = path.with_suffix(".weights.npz")
    if large:
        save_tensors(archive, large)
    declared = {
        name: msgspec.structs.replace(variable, value=None) if name in large else variable
        for name, variable in network.variables.items()
    }
    variables = [f"{_line(name)}: {_line(_fields(v))}" for name, v in declared.items()]
    optional = {
        "name": network.name,
        "loss": network.loss,
        "no_grad": network.no_grad,
        "batch": network.batch,
        "weights": archive.name if large else None,
    }
    members = [
        f'"format": {FORMAT}',
        *(f'"{key}": {_line(value)}' for key, value in optional.items() if value),
        '"variables": {' + _block(variables) + "}",
        '"ops": [' + _block([_op_text(describe(op)) for op in network.net.ops]) + "]",
    ]
    with replacing(path) as file:
        file.write(f"{{{_block(members)}}}\n".encode(errors="backslashreplace"))
    return [path, archive] if large else [path]


def _with_weights(network: Network, folder: Path, name: str) -> Network:
    require(name == Path(name).name, f"{name!r} must be the bare name of a file beside the network")
    variables = dict(network.variables)
    for key, value in read_tensors(folder / name).items():
        if key not in variables:
            raise InputError(f"{name}: {unknown('variable', key, variables)}")
        with located(f"{name}: {key!r}"):
            stored = msgspec.structs.replace(variables[key], value=value, range=None, fill=None)
            variables[key] = stored.validated()
    return replace(network, variables=variables, imported=True)


def _require_inputs(net: NetOp, declared: list[str]) -> None:
    missing = set(net.inputs).difference(declared)
    problems: list[str] = []
    for op in net.leaves():
        for slot, name in op.input_entries():
            if name in missing and len(problems) < 20:  # each suggestion searches every name
                missing.remove(name)
                late = f"{name!r} is read before any op writes it"
                cause = (
                    late
                    if name in net.outputs
                    else unknown("variable", name, [*declared, *net.outputs])
                )
                problems.append(f"{op}: input {slot.name}: {cause}")
    if problems:
        raise InputError(*problems)


def _fields(variable: Variable) -> dict[str, Any]:
    fields = ((f, getattr(variable, f.name)) for f in msgspec.structs.fields(variable))
    return {f.name: value for f, value in fields if value is not f.default}


def _line(value: Any) -> str:
    return json.dumps(strict(value), ensure_ascii=False)


def _block(lines: list[str]) -> str:
    return ("\n" + ",\n".join(lines)).replace("\n", "\n  ") + "\n" if lines else ""


def _op_text(description: dict[str, Any]) -> str:
    """One op to a line."""
    if "ops" not in description:
        return _line(description)
    children = [_op_text(child) for child in description.pop("ops")]
    return f'{_line(description)[:-1]}, "ops": [{_block(children)}]}}'
