"""Networks, their backward, the executor and the checker."""

import importlib
from typing import TYPE_CHECKING

from ..kernels.errors import InputError, UserCodeError
from .graph.assignment import single_assignment
from .graph.backward import backward, grad_op
from .graph.descriptions import create_op
from .graph.net import NetOp
from .graph.network import Network
from .graph.op import Op
from .io.netfile import load_network
from .io.onnx.plugins import onnx_converter
from .runtime import recurrent as _recurrent  # noqa: F401  (registers the operator)
from .runtime.scope import run

# The checker loads at its first use, since a run does without it.
_CHECKER = {
    "Report": ".check.report",
    "Verdict": ".check.report",
    "assert_gradients": ".check.entry",
    "gradcheck": ".check.entry",
    "watch": ".check.watch.watching",
}

if TYPE_CHECKING:
    from .check.entry import assert_gradients, gradcheck
    from .check.report import Report, Verdict
    from .check.watch.watching import watch
else:

    def __getattr__(name: str) -> object:
        if name not in _CHECKER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_CHECKER[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *_CHECKER]


__all__ = [
    "InputError",
    "NetOp",
    "Network",
    "Op",
    "Report",
    "UserCodeError",
    "Verdict",
    "assert_gradients",
    "backward",
    "create_op",
    "grad_op",
    "gradcheck",
    "load_network",
    "onnx_converter",
    "run",
    "single_assignment",
    "watch",
]
