"""What is kept of a JAX step: the differentiated function, and the values that it met."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src.core import eval_context

from ....kernels.arrays import Array
from ..definitions import Definition
from ..frameworks.plain import Tensor
from ..replay.jax_interpreter import is_inexact
from ..replay.jax_tape import JaxTape, TapeSlot


@dataclass(frozen=True)
class Axis:
    """Of a `vmap` around the call that takes the gradient."""

    name: Hashable
    size: int
    kept: int
    """How many of its examples are checked."""


@dataclass(eq=False)
class LossFunction:
    """Around it may lie `vmap`s and then a `shard_map`. With them it is one function of all their
    examples, whose loss is the sum of theirs."""

    tape: JaxTape
    place: str
    mesh: Any = field(default_factory=jax.sharding.get_abstract_mesh)
    has_x64: bool = field(default_factory=lambda: jax.config.jax_enable_x64)
    checks_vma: bool = field(default_factory=lambda: jax._src.config._check_vma.value)
    names: Sequence[str] = ()
    parameters: Sequence[TapeSlot] = ()
    varying: Sequence[TapeSlot] = ()
    """The other inputs that differ from step to step. The rest are the tape's `captured`."""
    differentiated: set[Definition] = field(default_factory=set)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        outside = dict.fromkeys(self.mesh.manual_axes, jax.sharding.AxisType.Auto)
        mesh = self.mesh.update_axis_types(outside) if outside else self.mesh
        with jax.enable_x64(self.has_x64), jax.sharding.use_abstract_mesh(mesh):
            yield

    def jaxpr(self, axes: Sequence[Axis]) -> Any:
        """It takes the parameters, the varying inputs and the captured ones."""
        sent, captured = [*self.parameters, *self.varying], list(self.tape.captured)

        def replay(xs: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
            ys = self.tape.replay(dict(zip([*sent, *captured], [*xs, *fixed])))
            return list(filter(is_inexact, map(jax.numpy.asarray, ys)))

        function: Callable[..., list[Tensor]] = replay
        for axis in axes:
            function = jax.vmap(function, (0, None), axis_name=axis.name)
        if self.mesh.manual_axes:
            function = partial(self._on_devices, function, [x.aval for x in sent])
        shapes = [self._shape(x.aval, [axis.kept for axis in reversed(axes)]) for x in sent]
        with self.tracing():
            fixed = [self._shape(x.aval, None) for x in captured]
            return jax.make_jaxpr(function)(shapes, fixed)

    def joined(self, parts: Array, aval: Any) -> Array:
        """From one part for each device to one for each that may differ."""
        axes = self.mesh.manual_axes
        return parts[tuple(slice(None) if x in self._varying_axes(aval) else 0 for x in axes)]

    @property
    def output_avals(self) -> list[Any]:
        avals = (x.aval if isinstance(x, TapeSlot) else jax.typeof(x) for x in self.tape.outputs)
        return list(filter(is_inexact, avals))

    def _varying_axes(self, aval: Any) -> list[str]:
        varying = aval.vma if hasattr(aval, "vma") else aval.manual_axis_type.varying
        return [x for x in self.mesh.manual_axes if x in varying or not self.checks_vma]

    def _shape(self, aval: Any, batch: list[int] | None) -> Any:
        if not (batch or self.mesh.manual_axes):
            return aval
        devices = [] if batch is None else [self.mesh.shape[x] for x in self._varying_axes(aval)]
        shape, sharding = (*devices, *(batch or ()), *aval.shape), aval.sharding
        spec = jax.P(*[None] * len(batch or ()), *sharding.spec)
        is_explicit = not self.mesh.manual_axes and any(sharding.spec)
        sharding = sharding.update(spec=spec) if is_explicit else None
        return jax.ShapeDtypeStruct(shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)

    def _on_devices(
        self, function: Any, avals: list[Any], xs: list[Tensor], fixed: list[Tensor]
    ) -> list[Tensor]:
        ins, outs = ([*map(self._varying_axes, each)] for each in (avals, self.output_avals))

        def local(xs: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
            ys = function([x.reshape(x.shape[len(axes) :]) for x, axes in zip(xs, ins)], fixed)
            return [y.reshape((1,) * len(axes) + y.shape) for y, axes in zip(ys, outs)]

        mapped = jax.shard_map(
            local,
            in_specs=([jax.P(*axes) for axes in ins], jax.P()),
            out_specs=[jax.P(*axes) for axes in outs],
            axis_names=set(self.mesh.manual_axes),
            check_vma=self.checks_vma,
        )
        return list(mapped(xs, fixed))


@dataclass(frozen=True)
class Step:
    number: int
    function: LossFunction
    axes: tuple[Axis, ...]
    inputs: Sequence[Array]
    """As `LossFunction.jaxpr` takes them."""
    outputs: Sequence[Array]
    dys: Sequence[Array]
    gradients: Sequence[Array]

    @property
    def omissions(self) -> list[str]:
        partly = (axis for axis in self.axes if axis.kept < axis.size)
        return [f"of {x.size} examples under vmap, the first was checked" for x in partly]


def host_copy(value: Any) -> Array:
    """The script may donate or overwrite its own."""
    if not jax.dtypes.issubdtype(dtype := jax.typeof(value).dtype, jax.dtypes.prng_key):
        return np.array(value, dtype)
    with eval_context():
        data = np.array(jax.random.key_data(value))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
