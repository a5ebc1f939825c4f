"""A whole jaxpr as a compiled program in float64, without the script's shardings."""

import hashlib
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ....kernels.arrays import Array
from ..frameworks.plain import Tensor
from ..precision import SINGLE
from .base import FEW, Unreplayable
from .jax_interpreter import (
    CUSTOM,
    DRAWS,
    OPAQUE,
    Interpreter,
    bound,
    implementation,
    inner,
    is_foreign,
    is_inexact,
    is_jaxpr,
    line_of,
    parts,
)

_IDENTITIES = (
    *("stop_gradient", "reduce_precision", "note_dy", "at_base"),
    *("sharding_constraint", "layout_constraint", "device_put", "reshard"),
)
_ON_BITS = "bitcast_convert_type", "nextafter", *DRAWS
_COMBINERS = "reduce", "reduce_window", "select_and_scatter"
_DROPPED = "precision", "sharding", "out_sharding"


@dataclass(frozen=True)
class Compiler:
    tracing: Callable[[], AbstractContextManager[Any]]
    """The script's settings, for Python of its own that has to be traced."""
    memory: float
    is_small: bool
    """Whether compiling takes longer than running."""
    executables: MutableMapping[bytes, Any] = field(default_factory=dict)
    """By their code. Outside `jit` each step has a record of its own, and most are alike."""


class JaxProgram(Interpreter):
    def __init__(
        self, closed: Any, compiler: Compiler, is_wide: bool = True, prolonged: int = 1
    ) -> None:
        super().__init__(prolonged)
        self.closed, self._compiler = closed, compiler
        self._is_wide = is_wide
        self.opaque_eps = 0.0
        """Of the coarsest type that it still has to compute in."""
        self.rounded_constants: dict[float, float] = {}
        """The eps of each that was typed into half-precision code."""
        shapes = list(map(self._shape, closed.in_avals))
        with _on_the_host():
            self._executable = self._compiled(jax.jit(lambda *xs: self(closed, *xs)).lower(*shapes))

    def run(self, *arrays: Array) -> list[Array]:
        with _on_the_host():
            try:
                return [np.array(y) for y in self._executable(*self._given(arrays))]
            except jax.errors.JaxRuntimeError as error:  # a callback has raised
                raise Unreplayable("its replay raised an error") from error

    def first_not_finite(self, *arrays: Array) -> Any | None:
        """The equation at which the results' NaNs or infinities start."""
        closed = jax.make_jaxpr(partial(Interpreter(), self.closed))(*self.closed.in_avals)
        floats = [(x, y) for x in closed.eqns for y in x.outvars if is_inexact(y.aval)]
        shown = closed.jaxpr.replace(
            outvars=[y for _, y in floats], debug_info=closed.jaxpr.debug_info.with_unknown_names()
        )

        def flags(*xs: Tensor) -> list[Tensor]:
            ys = self(core.ClosedJaxpr(shown, closed.consts), *xs)
            return [jnp.isfinite(y).all() for y in ys]

        with _on_the_host():
            found = zip(floats, jax.jit(flags)(*self._given(arrays)))
            makers = {y: equation for (equation, y), is_finite in found if not is_finite}
        equation, atoms = None, closed.jaxpr.outvars
        while bad := [x for x in atoms if not isinstance(x, core.Literal) and x in makers]:
            equation = makers[bad[0]]
            atoms = equation.invars
        return equation

    def _given(self, arrays: Sequence[Array]) -> list[Array]:
        each = zip(arrays, self.closed.in_avals, strict=True)
        return [np.asarray(x, self._dtype(a.dtype)) if is_inexact(a) else x for x, a in each]

    def _compiled(self, lowered: Any) -> Any:
        compiler, text = self._compiler, lowered.as_text()
        key = hashlib.sha256(text.encode()).digest()
        if key not in compiler.executables or "callback" in text:
            quickly = {"xla_backend_optimization_level": 0} if compiler.is_small else {}
            compiler.executables[key] = lowered.compile(quickly)
        if use := compiler.executables[key].memory_analysis():
            size = use.temp_size_in_bytes + use.argument_size_in_bytes + use.output_size_in_bytes
            if size > compiler.memory:
                raise Unreplayable(
                    f"its replay needs {size / 1e9:.2g} GB, which is over the budget"
                )
        return compiler.executables[key]

    # As an interpreter

    def constant(self, value: Any) -> Tensor:
        if not is_inexact(value):
            return np.asarray(value) if _is_plain_array(value) else value
        wide = np.asarray(value).astype(self._dtype(value.dtype))
        if (eps := float(jnp.finfo(value.dtype).eps)) > SINGLE.eps and wide.size <= FEW:
            self.rounded_constants |= dict.fromkeys(_rounded_among(wide), eps)
        return wide

    def literal(self, atom: Any) -> Tensor:
        return self.constant(np.asarray(atom.val, atom.aval.dtype))

    def bind(self, equation: Any, operands: list[Tensor]) -> Sequence[Tensor]:
        name, primitive = equation.primitive.name, equation.primitive
        if name in _IDENTITIES:
            return operands[: len(equation.outvars)]
        if not equation.outvars and (name == "io_callback" or is_foreign(primitive)):
            return []
        if name == "io_callback":
            raise Unreplayable(f"the io_callback at {line_of(equation)} must not run again")
        if name in CUSTOM:
            return self(inner(equation)[0], *operands)
        if name == "custom_lin":  # a tangent, which a forward has no use for
            return [jnp.zeros(y.aval.shape, self._dtype(y.aval.dtype)) for y in equation.outvars]
        if name in OPAQUE or name in _ON_BITS:
            return self._as_it_was(equation, operands)
        if is_foreign(primitive) or (inner(equation) and name not in _COMBINERS):
            with self._compiler.tracing():
                seen = implementation(equation)
            return self(seen, *operands) if seen else self._as_it_was(equation, operands)
        params = {k: None if k in _DROPPED else self._param(x) for k, x in equation.params.items()}
        results = primitive.bind(*operands, **params)
        return list(results) if primitive.multiple_results else [results]

    def mesh(self, mesh: Any) -> Any:
        if not (outer := jax.sharding.get_abstract_mesh()).empty:
            return outer
        hosts = jax.devices("cpu")
        devices = np.array((hosts if len(hosts) >= mesh.size else jax.devices())[: mesh.size])
        return jax.sharding.Mesh(devices.reshape(mesh.axis_sizes), mesh.axis_names)

    def _as_it_was(self, equation: Any, operands: list[Tensor]) -> list[Tensor]:
        each = zip(operands, equation.invars)
        results = bound(
            equation, *(x.astype(v.aval.dtype) if is_inexact(x) else x for x, v in each)
        )
        if equation.primitive.name not in _ON_BITS:
            floats = filter(is_inexact, results)
            self.opaque_eps = max([self.opaque_eps, *(jnp.finfo(y.dtype).eps for y in floats)])
        return [y.astype(self._dtype(y.dtype)) if is_inexact(y) else y for y in results]

    def _param(self, value: Any) -> Any:
        if is_jaxpr(value):
            shapes = [self._shape(x.aval) for x in parts(value)[0].invars]
            traced = jax.make_jaxpr(lambda *xs: self(value, *xs))(*shapes)
            return traced if isinstance(value, core.ClosedJaxpr) else traced.jaxpr
        return self._dtype(value) if isinstance(value, np.dtype) else value

    def _shape(self, aval: Any) -> Any:
        return jax.ShapeDtypeStruct(aval.shape, self._dtype(aval.dtype))

    def _dtype(self, dtype: Any) -> Any:
        if not (self._is_wide and jnp.issubdtype(dtype, jnp.inexact)):
            return dtype
        return np.dtype(np.float64 if jnp.issubdtype(dtype, jnp.floating) else np.complex128)


@contextmanager
def _on_the_host() -> Iterator[None]:
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


def _rounded_among(constant: Array) -> list[float]:
    """bfloat16 makes 1.125 of 2/√π, so only whole numbers and the simplest fractions are exact."""
    sizes = abs(constant[np.isfinite(constant)]).astype(float)
    return list(sizes[(sizes % 1 != 0) & (np.frexp(sizes)[0] * 4 % 1 != 0)])


def _is_plain_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and not jnp.issubdtype(value.dtype, jax.dtypes.extended)
