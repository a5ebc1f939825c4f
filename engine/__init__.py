"""Networks, their backward, the executor and the checker."""

from ..kernels.errors import InputError
from . import recurrent as _recurrent  # noqa: F401  (registers the operator)
from .adapters import assert_gradients, gradcheck
from .assignment import single_assignment
from .backward import backward, grad_op
from .descriptions import create_op
from .net import NetOp
from .netfile import load_network
from .network import Network
from .op import Op
from .scope import run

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
    "run",
    "single_assignment",
]
