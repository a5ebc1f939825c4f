"""Which of the values that a model stores are learnt, and which are constants."""

import re

import onnx

from ....kernels.arrays import Array

_MASKING, _HALF_MASKING = 1e9, 65504
"""A tensor with values this large is an attention mask."""
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_PADDLE_PARAMETER = re.compile(r"\.[wb]_\d+")


class ParameterRule:
    """The exporter's word counts where it gives one. Otherwise, all but a lone number is learnt."""

    def __init__(self, model: onnx.ModelProto) -> None:
        """From the model as it is saved: what its functions hold is never learnt."""
        graph = model.graph
        self._own = {name for node in graph.node for name in node.output}
        self._halves = {
            t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT16
        }
        self._is_pytorch = model.producer_name == "pytorch"
        self._inputs = {entry.name for entry in graph.input}
        signature = next((p.value for p in graph.metadata_props if p.key == _SIGNATURE), None)
        self._listed = signature and tuple(re.findall(r": PARAMETER target='(.*)'", signature))
        self._origins = {
            entry.name: re.findall(r"'(.*?)'", p.value)
            for entry in graph.value_info
            for p in entry.metadata_props
            if p.key == _FOLDED_FROM
        }

    def folded(self, initializers: list[str]) -> list[str]:
        """The module's parameters that are gone or, failing a list, what took their place."""
        if self._listed is not None:
            return [name for name in self._listed if name not in initializers]
        return [name for name in initializers if self._is_pytorch and name.startswith("onnx::")]

    def split(self, learnt: list[str]) -> list[str]:
        """The parameters that were folded into another in only some of their uses."""
        copied = {origin for name in learnt for origin in {*self._origins.get(name, ())} - {name}}
        return [name for name in learnt if name in copied]

    def is_learnt(self, name: str, value: Array, *, is_initializer: bool) -> bool:
        if value.dtype.kind != "f" or not value.size or not (is_initializer or name in self._own):
            return False
        masking = _HALF_MASKING if name in self._halves else _MASKING
        if value.min() <= -masking or value.max() >= masking:
            return False
        if self._listed is not None:  # a folded batch norm makes `conv.weight_bias`
            origins = (name, *self._origins.get(name, ()))
            return any(
                origin.removesuffix("_bias") in self._listed or origin in self._listed
                for origin in origins
            )
        if self._is_pytorch:  # its older exporter has the module's state in initializers alone
            return is_initializer
        is_marked = name in self._inputs or bool(_PADDLE_PARAMETER.search(name))
        return is_marked or value.size > 1 or (is_initializer and value.ndim > 0)


def untie(model: onnx.ModelProto) -> None:
    """Give back to each parameter its own initializer.

    PyTorch's older exporter keeps one of those that are equal, as all fresh biases are, and has an
    Identity write each of the others under its name.
    """
    graph = model.graph
    stored, outputs = {t.name: t for t in graph.initializer}, {entry.name for entry in graph.output}
    for position, node in reversed(list(enumerate(graph.node))):
        is_copy = node.op_type == "Identity" and len(node.input) == len(node.output) == 1
        if model.producer_name == "pytorch" and is_copy and node.input[0] in stored:
            (name,) = node.output
            if name not in outputs and not name.startswith("/") and not node.metadata_props:
                graph.initializer.append(stored[node.input[0]])
                graph.initializer[-1].name = name
                del graph.node[position]
