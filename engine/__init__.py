"""Networks, their backward, the executor and the checker."""

from ..kernels.errors import InputError
from .check.entry import assert_gradients, gradcheck
from .check.watch.watching import watch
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

__all__ = [
    "InputError",
    "NetOp",
    "Network",
    "Op",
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
