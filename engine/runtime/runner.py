"""From a network and a feed to a program that is ready to step, and what a run reports."""

import fnmatch
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...kernels.arrays import Array
from ...kernels.declaration import GRAD
from ...kernels.devices import CPU, Device
from ...kernels.errors import InputError, located, require, unknown
from ...kernels.spec import Shape, Spec
from ...kernels.variable import cast
from ..graph.fusion import fused
from ..graph.infer import infer
from ..graph.network import Network
from .call import Call, Context, KernelChoice
from .executor import Program
from .feed import OFFSETS, Fed, Inputs, require_room_for_offsets, settle_inputs, unused_notes
from .needs import drawn_notes, unfed_and_idle, without_readers
from .non_finite import NonFinite, Origin


@dataclass(frozen=True)
class Settings:
    device: Device = CPU
    dtype: str | None = None
    """Replaces every float type."""
    seed: int = 0
    kernels: KernelChoice = "auto"
    optimize: bool = True
    batch: int | None = None
    shapes: Mapping[str, Shape] = field(default_factory=dict)

    def context(self) -> Context:
        return Context(self.device, self.kernels, self.seed)


class Run:
    """A network with its inputs in place. For gradients, pass `network.with_backward()`."""

    def __init__(
        self,
        network: Network,
        feed: Mapping[str, Fed] | None = None,
        settings: Settings | None = None,
        fetch: Sequence[str] = (),
    ) -> None:
        feed, settings = feed or {}, settings or Settings()
        self.notes = [*network.notes, *unused_notes(network, feed, _seed_names(network))]
        inputs = settle_inputs(network, feed, settings.dtype, settings.batch, settings.shapes)
        with located(network.source):
            self.fetched = _matching(network, fetch) if fetch else network.results()
        idle = unfed_and_idle(network, self.fetched.values(), inputs.fed)
        self.notes += drawn_notes(network, inputs.fed, idle)
        if not inputs.fed:  # a wholly drawn run leaves out only what cannot be drawn
            idle = {name for name in idle if not network.variables[name].can_be_drawn}
        self.network = inputs.network = network = without_readers(network, idle)
        seeds = _seed_names(network)
        _feed_seeds(inputs, {seeds[name]: feed[name] for name in seeds if name in feed})
        with located(network.source):
            keep = self.fetched.values() if settings.optimize else None
            inputs.specs = {k: spec for k, spec in inputs.specs.items() if k not in idle}
            optimized = network if keep is None else _fused(network, inputs, keep)
            self.program = _program(optimized, inputs.specs, keep, settings.context())
        values = inputs.values(settings.seed, without=idle)
        with located(network.source):
            self.program.feed(values)

    def step(self) -> dict[str, Array]:
        """The fetched tensors, which the next step overwrites."""
        with located(self.network.source):
            results = self.program.run()
        return {name: results[value] for name, value in self.fetched.items()}

    def non_finite(self) -> Origin | None:
        """In the net as it is written, so that the op is one that the user knows."""
        specs = self.program.inputs
        program = _program(self.network, specs, self.fetched.values(), self.program.context)
        program.feed({name: self.program.scope[name] for name in specs})
        return NonFinite(program).behind(self.fetched.values())

    def offsets(self) -> dict[str, Array]:
        """The offsets of the fetched sequences, as a feed would give them."""
        specs = {name: self.program.specs[value] for name, value in self.fetched.items()}
        offsets = {name: spec.offsets for name, spec in specs.items() if spec.offsets}
        with located(self.network.source):
            require_room_for_offsets(offsets, self.fetched)
        return {name + OFFSETS: np.array(starts) for name, starts in offsets.items()}

    def time_steps(self, count: int, advance: Callable[[], object] = lambda: None) -> list[float]:
        """The seconds that each of `count` whole steps takes."""
        device, seconds = self.program.context.device, []
        device.synchronize()
        for _ in range(count):
            start = time.perf_counter()
            self.program.run()
            device.synchronize()
            seconds.append(time.perf_counter() - start)
            advance()
        return seconds

    def time_calls(self, count: int) -> dict[Call, list[float]]:
        """The seconds that each call takes in each of `count` steps."""
        device = self.program.context.device
        seconds: dict[Call, list[float]] = {call: [] for call in self.program.calls}
        device.synchronize()
        for _ in range(count):
            start = time.perf_counter()
            for call in self.program.trace():
                device.synchronize()
                seconds[call].append(time.perf_counter() - start)
                start = time.perf_counter()
        return seconds


def check_shapes(network: Network, shapes: Mapping[str, Shape]) -> None:
    """Infer every shape without running, with the sizes that apply when nothing is fed."""
    specs = settle_inputs(network, {}, shapes=shapes).specs
    with located(network.source):
        infer(network.net.leaves(), specs)


def _fused(network: Network, inputs: Inputs, keep: Collection[str]) -> Network:
    """The parts of a gradient that backward sums exist only in the net as it is written."""
    forward = network.forward or network
    values = {name.removesuffix(GRAD) for name in keep}
    if not values <= {*forward.variables, *forward.net.outputs}:
        return network
    specs = {name: spec for name, spec in inputs.specs.items() if name in forward.variables}
    changed = fused(forward, specs, {*values, *keep}, inputs.fed)
    if changed is forward:
        return network
    return changed.with_backward() if network.forward else changed


def _program(
    network: Network, specs: Mapping[str, Spec], keep: Collection[str] | None, context: Context
) -> Program:
    """Without the ops whose results are fed."""
    ops = [op for op in network.net.leaves() if specs.keys().isdisjoint(op.writes)]
    return Program(ops, specs, keep, context)


def _matching(network: Network, patterns: Sequence[str]) -> dict[str, str]:
    exact = {name: name for name in network.net.outputs} | network.tensors
    fetched: dict[str, str] = {}
    for pattern in patterns:
        matches = (name for name in network.tensors if fnmatch.fnmatchcase(name, pattern))
        names = [pattern] if pattern in exact else list(matches)
        if not names:
            forward_only = GRAD in pattern and not network.seeded
            problem = unknown("variable", pattern, network.tensors)
            raise InputError(f"--fetch: {'gradients need --backward' if forward_only else problem}")
        fetched |= {name: exact[name] for name in names}
    return fetched


def _seed_names(network: Network) -> dict[str, str]:
    """The names under which a feed may give the gradients that backward starts from."""
    gradient_of = {start: gradient for gradient, start in network.seeded.items()}
    plain = {name + GRAD: gradient_of[v] for name, v in network.tensors.items() if v in gradient_of}
    return plain | {
        gradient: gradient for gradient in gradient_of.values() if gradient not in plain
    }


def _feed_seeds(inputs: Inputs, seeds: Mapping[str, Fed]) -> None:
    if not seeds:
        return
    with located(inputs.network.source):
        specs = infer(inputs.network.net.leaves(), inputs.specs)
    for name, fed in seeds.items():
        spec = inputs.specs[name] = specs[name]
        with located(f"{fed.source}: {name!r}"):
            require(fed.array.shape == spec.shape, f"has shape {list(fed.array.shape)}, not {spec}")
            inputs.fed[name] = cast(fed.array, spec.dtype)
