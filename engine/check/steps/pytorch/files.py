"""A step's record as a file, which any process may judge."""

import pickle
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch

from .....kernels.errors import InputError, located
from ....io.files import replacing
from ...replay import tape
from ..documents import Decoder, Encoder
from . import record
from .record import Step

_CONSTANTS = torch.dtype, torch.layout, torch.memory_format


def save_step(step: Step, path: Path, pickled: Any) -> None:
    """`pickled` turns a Triton kernel into bytes."""
    tensors, kernels = list[Any](), dict[Any, int]()

    def other(value: Any) -> list[Any]:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return ["tensor", len(tensors) - 1]
        if isinstance(value, torch._ops.OpOverload):
            return ["op", str(value)]
        if isinstance(value, _CONSTANTS):
            return ["constant", str(value).removeprefix("torch.")]
        if isinstance(value, torch.device | torch.Generator):
            return ["device"] if isinstance(value, torch.device) else ["none"]
        if hasattr(value, "kernel"):
            views = value.found(tape.View)
            bare = value.mapped(tape.View, lambda *_: Ellipsis)
            return [
                "launch",
                code(value.kernel),
                code(replace(bare, kernel=None)),
                encoder.encoded(views),
            ]
        raise InputError(f"an op is given a {type(value).__name__}, which cannot be saved")

    def code(value: Any) -> int:
        key = value if callable(value) else object()
        if key not in kernels:
            kernels[key] = len(tensors)
            tensors.append(torch.frombuffer(bytearray(pickled(value)), dtype=torch.uint8))
        return kernels[key]

    encoder = Encoder([tape, record], other)
    document = encoder.document(step)
    with replacing(path) as file:
        torch.save({"document": document, "tensors": tensors}, file)


def read_step(path: Path) -> Step:
    with located(path):
        try:
            saved = torch.load(path, "cpu", weights_only=True, mmap=True)
            document, tensors = saved["document"], saved["tensors"]
        except (RuntimeError, KeyError, TypeError, ValueError, pickle.UnpicklingError):
            raise InputError("it is no record of a step") from None

        def other(kind: str, value: Any = None, *rest: Any) -> Any:
            if kind == "op":
                namespace, name, overload = value.split(".")
                return getattr(getattr(getattr(torch.ops, namespace), name), overload)
            if kind == "launch":
                views, launch = (
                    iter(decoder.decoded(rest[1])),
                    replace(code(rest[0]), kernel=code(value)),
                )
                return launch.mapped(EllipsisType, lambda *_: next(views))
            if kind in ("tensor", "constant"):
                return tensors[value] if kind == "tensor" else getattr(torch, value)
            return torch.device("cpu") if kind == "device" else None

        code = cache(lambda position: pickle.loads(tensors[position].numpy().tobytes()))
        decoder = Decoder([tape, record], other)
        step: Step = decoder.value_of(document)
    return step
