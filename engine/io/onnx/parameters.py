"""Which of the values that a model stores are learnt, and which are constants."""

import re

import onnx

from ....kernels.arrays import Array

_MASKING = 1e30
"""A tensor with values this large is an attention mask."""
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_PADDLE_PARAMETER = re.compile(r"\.[wb]_\d+")


class ParameterRule:
    """The exporter's word counts where it gives one. Otherwise, all but a lone number is learnt."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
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

    def is_learnt(self, name: str, value: Array, *, is_initializer: bool) -> bool:
        if value.dtype.kind != "f" or not value.size or (abs(value) >= _MASKING).any():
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
