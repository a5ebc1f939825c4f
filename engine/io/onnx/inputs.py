"""A model's inputs: their sizes, and values that integer ones can take when they are not fed."""

from collections.abc import Mapping, Sequence

import onnx

from ....kernels.errors import Problems, require
from ....kernels.spec import Shape, Spec
from ...graph.infer import legal_ids
from ...graph.op import Op

_DEFAULT_SIZE = 32
_KEEP_VALUES = {"reshape", "transpose", "slice", "expand", "concat", "to_integer", "where"}


def input_shapes(
    inputs: Sequence[onnx.ValueInfoProto],
    given: Mapping[str, Shape],
    batch: int | None,
    strict: bool = True,
) -> dict[str, Shape]:
    """An open size is taken from any given input that has a dimension of the same name.

    Unless `strict`, a given size counts even where the model declares another.
    """
    problems, declared = Problems(), {}
    sizes: dict[str, int] = {}
    for entry in inputs:
        with problems.at(f"input {entry.name!r}"):
            kind, shape = entry.type.WhichOneof("value"), given.get(entry.name)
            require(kind == "tensor_type", f"only tensors are supported, not {kind}")
            if not entry.type.tensor_type.HasField("shape"):
                require(shape is not None, "has no declared shape; feed it, or give --shape")
                continue
            dims = declared[entry.name] = dimensions(entry)
            if shape is not None:
                fits = all(isinstance(dim, str) or dim == n for dim, n in zip(dims, shape))
                problem = f"has shape {list(shape)}, but the model declares {dims}"
                require((fits or not strict) and len(dims) == len(shape), problem)
                sizes = {dim: n for dim, n in zip(dims, shape) if isinstance(dim, str)} | sizes
    problems.raise_any()

    def size(axis: int, dim: int | str) -> int:
        default = _DEFAULT_SIZE if axis else batch or 1
        return sizes.setdefault(dim, default) if isinstance(dim, str) else dim

    return {
        name: given[name] if name in given else tuple(size(*d) for d in enumerate(declared[name]))
        for name in (entry.name for entry in inputs)
    }


def id_range(name: str, ops: Sequence[Op], specs: Mapping[str, Spec]) -> tuple[int, int]:
    """Ids that every table which they index has; for anything else, such as a mask, 0 and 1."""
    copies = {name}
    ends: list[int] = []
    for op in ops:
        if copies.intersection(op.reads):
            ends += (legal.stop for ids, legal in legal_ids(op, specs) if ids in copies)
            if op.type in _KEEP_VALUES:
                copies.update(op.writes)
    return 0, max(min(ends, default=2), 1)


def dimensions(entry: onnx.ValueInfoProto) -> list[int | str]:
    """An open size without a name is named after its axis."""
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param or f"axis{axis}"
        for axis, dim in enumerate(entry.type.tensor_type.shape.dim)
    ]
