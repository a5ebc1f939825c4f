"""Which of the values that a model stores are learnt, and which are constants."""

import re

import numpy as np
import onnx

from ....kernels.arrays import Array
from . import reader
from .exporters import Record, paddle

_MASKING, _HALF_MASKING = 1e9, 65504
"""A tensor with values this large is an attention mask."""
_SOFT_MASKING = -1e4
_STATISTICS = re.compile(r"(^|\.)running_(mean|var)$")
_BUFFER = re.compile(r"(^|\.)_?(inv_freq|cos_cached|sin_cached)$")
_WEIGHT = re.compile(r"(^|[._])(weight|bias)(_[ih]h_l\d+(_reverse)?|_[gv]|_orig)?$")


class ParameterRule:
    """The exporter's word counts where it gives one. Otherwise, all but a lone number is learnt."""

    def __init__(self, model: onnx.ModelProto, record: Record) -> None:
        graph, self.record = model.graph, record
        self._halves = {
            t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT16
        }
        self._is_pytorch = model.producer_name == "pytorch"
        # Before version 4 of the format, every initializer had to be an input.
        self._inputs = {entry.name for entry in graph.input if model.ir_version >= 4}
        self.places = {place for place, _ in reader.stored_tensors(graph)}
        """Those of the model as it is saved: what its functions hold is never learnt."""

    def is_parameter(self, name: str, value: Array, *, is_initializer: bool) -> bool:
        if value.dtype.kind != "f" or not value.size:
            return False
        masking = _HALF_MASKING if name in self._halves else _MASKING
        if value.min() <= -masking or value.max() >= masking:
            return False
        if self.record.parameters is not None:
            return name in self.record.parameters or name in self.record.frozen
        if paddle.PARAMETER.search(name):
            return True
        if name in self.record.constants or _BUFFER.search(name) or _is_mask(name, value):
            return False
        is_marked = self._is_pytorch or name in self._inputs
        return is_marked or value.size > 1 or (is_initializer and value.ndim > 0)

    def is_frozen(self, name: str) -> bool:
        is_guessed = self.record.parameters is None and _STATISTICS.search(name)
        return name in self.record.frozen or bool(is_guessed)

    def is_sure(self, name: str) -> bool:
        """That it is no buffer."""
        return self.record.parameters is not None or bool(paddle.PARAMETER.search(name))


def is_named_as_weight(name: str) -> bool:
    return bool(_WEIGHT.search(name))


def _is_mask(name: str, value: Array) -> bool:
    """Zeros beside ones, or beside a number that hides a score. A weight may start as the first."""
    low, high = value.min(), value.max()
    if not ((value == low) | (value == high)).all():
        return False
    if low <= _SOFT_MASKING:
        return bool(high in (0, low))
    # GPT's causal mask is called `bias`, but has four axes.
    is_weight = is_named_as_weight(name) and not (name.endswith("bias") and value.ndim > 2)
    is_identity = value.ndim == 2 and np.array_equal(value, np.eye(*value.shape, dtype=bool))
    return (low, high) == (0, 1) and not (is_weight or is_identity)
