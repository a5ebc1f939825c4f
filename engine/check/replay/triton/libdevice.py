"""libdevice, which the interpreter lacks."""

from functools import reduce
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import interpreter_semantic as semantic

from .arithmetic import TritonBlock
from .functions import PREDICATES, rule_for

MODULES = tuple(f"triton.language.extra.{name}libdevice" for name in ("", "cuda.", "hip."))


def call(name: str, *arguments: Any, **_: Any) -> Any:
    tensors, builder = list(map(semantic.to_tensor, arguments)), semantic.builder
    if name in PREDICATES:
        result = TritonBlock(PREDICATES[name](tensors[0].handle.data), tl.int1)
        return tl.tensor(
            result, tensors[0].type.with_element_ty(tl.int1) if tensors[0].shape else tl.int1
        )
    rounding = {"llrint": "rint", "llround": "round", "float2int_rn": "rint"}.get(name)
    if not (rule := rounding or rule_for(name)):
        builder.refuse(f"libdevice's {name}")
    dtype = tl.float64 if tensors[0].dtype == tl.float64 else tl.float32
    widest = reduce(lambda a, b: semantic.broadcast_impl_value(a, b)[0], tensors)
    tensors = [semantic.cast(semantic.broadcast_impl_value(x, widest)[0], dtype) for x in tensors]
    result = tl.tensor(
        builder.arithmetic.applied(rule, *(x.handle for x in tensors)), tensors[0].type
    )
    return (
        semantic.cast(result, tl.int64 if name.startswith("ll") else tl.int32)
        if rounding
        else result
    )
