"""The loss of some examples, in float64 and with `is_test` set, to try out what a net allows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...kernels.arrays import Array
from ...kernels.errors import located
from ...kernels.spec import Spec
from ..graph.fusion import fused
from ..graph.infer import infer
from ..graph.network import Network
from ..graph.subnets import for_evaluation
from ..runtime.call import Context, KernelChoice
from ..runtime.executor import Program
from ..runtime.runner import Settings
from .dataset import Dataset, specs_of
from .sizing import Sizing

_TOLERANCE = 1e-6  # far above float64's rounding, as a plugin may compute in float32


@dataclass(frozen=True)
class Trial:
    sizing: Sizing
    data: Dataset
    others: Mapping[str, Array]
    """The values of the variables that hold no examples."""
    settings: Settings

    def prepared(self, examples: Array) -> tuple[Network, dict[str, Array], dict[str, Spec]]:
        """Shapes that do not fit raise."""
        values, specs = self.data.take(examples)
        network, constants = self.sizing.at(specs, self.others)
        specs = specs_of(constants, self.data.inputs.specs) | specs
        specs = {name: _in_float64(spec) for name, spec in specs.items()}
        with located(network.source):
            infer(network.net.leaves(), specs)
        return replace(network, net=for_evaluation(network.net)), constants | values, specs

    def loss(self, examples: Array) -> float:
        (network, values, specs), whole = self.prepared(examples), self.sizing.network
        loss = whole.tensors[whole.loss or ""]
        if self.settings.optimize:  # or attention would store its scores
            learnt = (name for name, variable in whole.variables.items() if variable.parameter)
            network = fused(network, specs, [loss], {*self.sizing.feed, *self.data.names, *learnt})
        # Small ops would not repay compiling for float64, but a large plain one takes much memory.
        kernels: KernelChoice = "plain" if self.settings.kernels == "plain" else "auto"
        context = Context(self.settings.device, kernels)
        program = Program(network.net.leaves(), specs, [loss], context)
        program.feed(values)
        return float(program.run()[loss].mean())


def differ(first: float, second: float) -> bool:
    return abs(first - second) > _TOLERANCE * (abs(first) + _TOLERANCE)


def _in_float64(spec: Spec) -> Spec:
    return replace(spec, dtype=np.dtype("float64")) if spec.is_float else spec
