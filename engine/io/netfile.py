"""Network files."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ...kernels.attributes import Positive
from ...kernels.errors import InputError, Problems, located, require, unknown
from ...kernels.spec import Shape
from ...kernels.spelling import Vocabulary
from ...kernels.variable import Variable, cast
from ..graph.assignment import assign, overwrites_by_name
from ..graph.collector import collector_paused
from ..graph.descriptions import create_net, describe, read_entry
from ..graph.limits import holds_backward, require_within_limits
from ..graph.net import NetOp
from ..graph.network import Network
from ..graph.op import EMPTY
from ..runtime.feed import Fed
from ..runtime.runner import Settings
from .feedfile import read_tensors
from .files import replacing, save_tensors
from .jsonfile import parse_json, read_json, require_small, strict
from .onnx import is_model, open_model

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
    overwrites: dict[str, str] | None = None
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
    return _load(net, shapes or {}, batch, {})


def load_for(net: str, feed: Mapping[str, Fed], settings: Settings) -> Network:
    shapes = {name: fed.array.shape for name, fed in feed.items()}
    return _load(net, {**settings.shapes, **shapes}, settings.batch, feed)


def _load(
    net: str | Path, shapes: Mapping[str, Shape], batch: int | None, feed: Mapping[str, Fed]
) -> Network:
    path, bundled = Path(net), bundled_networks()
    with located(net):
        if str(net) in bundled and not path.is_file():
            path = bundled[str(net)]
        elif not path.exists():
            close = Vocabulary(bundled).nearest(path.stem)
            hint = f"did you mean {close!r}?" if close else f"those are {', '.join(bundled)}"
            raise InputError(f"no such file, and no bundled network; {hint}")
        if is_model(path):
            return open_model(path, feed).network(shapes, batch)
        is_weights = path.suffix.lower() in (".pdiparams", ".pdparams")
        require(not is_weights, "holds only weights; give the .json that paddle.jit.save writes")
        document = read_json(path)
    network = read_network(document, str(net), path.parent)
    return replace(network, files=(path, *network.files))


@collector_paused()
def read_network(content: Any, source: str, folder: Path = Path()) -> Network:
    """The network that a parsed file describes."""
    with located(source):
        version = content.get("format", FORMAT) if isinstance(content, dict) else FORMAT
        require(isinstance(version, int | float), f"format: must be a number, not {_line(version)}")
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

        earlier = _earlier_overwrites(document, net)
        net, later = assign(net, variables)
        overwrites = earlier | {name: earlier.get(old, old) for name, old in later.items()}
        stated = document.loss, document.no_grad, document.name, document.batch
        network = Network(source, variables, net, *stated, overwrites=overwrites)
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
        if variable.parameter or not 0 < variable.value.size <= _MAX_INLINE
    }
    archive = weights_beside(path)
    content = _text(network, large, archive.name).encode(errors="backslashreplace")
    with located(f"{path}: not saved, since it could not be loaded again"):
        require_small(content)
        document = parse_json(content)
        document.pop("weights", None)
        read_network(document, network.source)
    with replacing(path) as file:
        file.write(content)
        file.flush()  # a full disk shows now, before the old network loses its weights
        if large:
            save_tensors(archive, large)
    return [path, archive] if large else [path]


def weights_beside(path: Path) -> Path:
    return path.with_suffix(".weights.npz")


def _text(network: Network, large: Collection[str], archive: str) -> str:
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
        "weights": archive if large else None,
    }
    members = [
        f'"format": {FORMAT}',
        *(f'"{key}": {_line(value)}' for key, value in optional.items() if value),
        *_overwrites_member(network),
        '"variables": {' + _block(variables) + "}",
        '"ops": [' + _block([_op_text(describe(op)) for op in network.net.ops]) + "]",
    ]
    return f"{{{_block(members)}}}\n"


def _overwrites_member(network: Network) -> list[str]:
    """Even an empty one, where a name would otherwise be taken for a later value."""
    stated = {later: name for name, values in network.versions.items() for later in values[1:]}
    needed = stated or overwrites_by_name(network.net, network.variables)
    return [f'"overwrites": {_line(stated)}'] if needed else []


def _earlier_overwrites(document: Document, net: NetOp) -> dict[str, str]:
    """The values that were renamed before the file was saved.

    Version 0.1.0 left that to the names. What it saved ends in a backward or, if it is a failure,
    has bare variables and every op just as `describe` has it. Elsewhere, `h@1` is a user's name.
    """
    if document.overwrites is not None:
        return document.overwrites
    by_name = overwrites_by_name(net, document.variables)
    if not by_name or holds_backward(document.ops):
        return by_name
    bare = all(
        entry.keys() <= {"shape", "dtype", "offsets"} for entry in document.variables.values()
    )
    return by_name if bare and strict([describe(op) for op in net.ops]) == document.ops else {}


def _with_weights(network: Network, folder: Path, name: str) -> Network:
    require(name == Path(name).name, f"{name!r} must be the bare name of a file beside the network")
    variables = dict(network.variables)
    for key, value in read_tensors(folder / name).items():
        if key not in variables:
            raise InputError(f"{name}: {unknown('variable', key, variables)}")
        with located(f"{name}: {key!r}"):
            stored = msgspec.structs.replace(variables[key], value=value, range=None, fill=None)
            variables[key] = stored.validated()
    return replace(network, variables=variables, imported=True, files=(folder / name,))


def _require_inputs(net: NetOp, declared: list[str]) -> None:
    missing = set(net.inputs).difference(declared)
    if not missing:
        return
    problems, written = [], set(net.outputs)
    vocabulary = Vocabulary([*declared, *net.outputs])
    for op in net.leaves():
        for slot, name in op.input_entries():
            if name in missing:
                missing.remove(name)
                late = f"{name!r} is read before any op writes it"
                cause = late if name in written else vocabulary.unknown("variable", name)
                problems.append(f"{op}: input {slot.name}: {cause}")
    raise InputError(*problems)


def _fields(variable: Variable) -> dict[str, Any]:
    if variable.value is not None:  # from a file of weights, it may be of any type
        value = cast(variable.value, np.dtype("float64" if variable.is_float else "int64"))
        variable = msgspec.structs.replace(variable, value=value)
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
