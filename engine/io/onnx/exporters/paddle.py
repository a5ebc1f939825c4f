"""What `paddle.jit.save` writes, and what paddle2onnx makes of it."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from .....kernels.errors import InputError, require
from ...jsonfile import read_json
from .. import reader
from .record import Record

PARAMETER = re.compile(r"\.[wb]_\d+")
"""In the name that Paddle gives one."""
_CONSTANT = re.compile(
    r"const\.|helper\.constant\.|p2o\.pd_op\.(full|arange|assign_value|eye|linspace|tri[lu])"
    r"|\w*tmp_\d+$|generated_tensor_\d+$"
)
"""The names of the converter's own constants, and those that Paddle gives to buffers."""
_GENERATED = re.compile(r"(p2o|helper|auto)\.|[A-Z]\w*\.\d+$")
_OPSET = 17
_CONVERT = """
import pathlib, sys, paddle2onnx
program, weights, opset, target = sys.argv[1:]
pathlib.Path(target).write_bytes(paddle2onnx.export(program, weights, opset_version=int(opset)))
"""


def is_from_paddle(graph: onnx.GraphProto) -> bool:
    names = (place[-1] for place, _ in reader.stored_tensors(graph))
    return "PaddlePaddle" in graph.name or any(map(PARAMETER.search, names))


def restore(graph: onnx.GraphProto, path: Path) -> Record:
    """From the names alone."""
    _mask_padding(graph, path)
    written = {name for node in graph.node for name in node.output}
    constants = {*filter(_CONSTANT.match, [*written, *(t.name for t in graph.initializer)])}
    return Record(constants={*constants, *filter(_GENERATED.match, written)})


def converted(path: Path) -> tuple[onnx.ModelProto, Record]:
    """With its own program at hand, which says what trains, and how."""
    weights = path.with_suffix(".pdiparams")
    record = None if path.suffix.lower() == ".pdmodel" else _read_program(path)
    needs_weights = record is None or record.parameters
    require(weights.is_file() or not needs_weights, f"needs its weights beside it, in {weights}")
    model = _through_paddle2onnx(path, weights)
    record = record or restore(model.graph, path)
    record.files.append(weights)
    return model, record


def _through_paddle2onnx(program: Path, weights: Path) -> onnx.ModelProto:
    """In a process of its own, since it prints as it goes, and aborts on what it cannot convert."""
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "model.onnx"
        arguments = map(str, (program.absolute(), weights.absolute(), _OPSET, target))
        done = subprocess.run(
            [sys.executable, "-P", "-c", _CONVERT, *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode or not target.is_file() or not target.stat().st_size:
            raise InputError(f"paddle2onnx cannot convert it: {_complaint(done.stdout)}")
        return reader.read_model(target)


def _complaint(output: str) -> str:
    """Its first error. What follows is about the abort."""
    lines = re.sub(r"\x1b\[\d*m|\[Paddle2ONNX]", "", output).strip().splitlines() or ["no reason"]
    errors = (line for line in lines if re.search(r"\[ERROR]|Error:|what\(\)", line))
    return next(errors, lines[-1]).rpartition("[ERROR]")[2].strip()


def _read_program(path: Path) -> Record:
    """It is saved for inference, but keeps what each layer does in training."""
    record, names, numbers, dropouts = Record(), {}, {}, 0
    try:
        for op in _ops(read_json(path)["program"]):
            kind = op["#"].rpartition(".")[2].removesuffix("_")
            if kind == "p":
                names[op["O"]["%"]] = name = op["A"][3]
                _persistable, stops_gradient, trains = op["OA"]
                record.frozen.update([name] if stops_gradient or not trains else [])
                continue
            attrs = {entry["N"]: entry["AT"].get("D") for entry in op.get("A", ())}
            inputs = [entry["%"] for entry in op.get("I", ())]
            if kind == "full":
                numbers[op["O"][0]["%"]] = attrs["value"]
            elif kind == "batch_norm" and inputs[1] in names and not attrs["use_global_stats"]:
                record.moving_means.add(names[inputs[1]])
            elif kind == "dropout":
                if 0 < (share := attrs.get("p") or numbers.get(inputs[-1], 0)) < 1:
                    record.dropouts[f"p2o.pd_op.dropout.{dropouts}.0"] = share
                dropouts += 1
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"is not a program as paddle.jit.save writes one ({error!r})") from None
    record.parameters = set(names.values())
    return record


def _ops(holder: Any) -> Iterator[Any]:
    for block in (block for region in holder.get("regions", ()) for block in region["blocks"]):
        for op in block["ops"]:
            yield op
            yield from _ops(op)


def _mask_padding(graph: onnx.GraphProto, path: Path) -> None:
    """paddle2onnx multiplies a table by a mask for its padding index, and may then fold the two."""
    tables = {tensor.name: tensor for tensor in graph.initializer if tensor.name.startswith("Mul.")}
    for position, node in reversed(list(enumerate(graph.node))):
        is_lookup = node.op_type == "Gather" and ".embedding." in "".join(node.output)
        if is_lookup and node.input and node.input[0] in tables:
            table = tables[node.input[0]]
            values, mask = reader.read_exactly(table, path), f"const.padding.{position}"
            rows = numpy_helper.from_array(values.any(-1, keepdims=True).astype(values.dtype))
            node.input[0] = masked = f"helper.masked.{position}"
            graph.node.insert(position, helper.make_node("Mul", [table.name, mask], [masked]))
            graph.node.insert(position, helper.make_node("Constant", [], [mask], value=rows))
