"""In JAX the record is a jaxpr, and a replay evaluates it with every float widened."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import source_info_util
from jax.extend import core

from ....kernels.arrays import Array
from ....kernels.errors import is_ours
from .. import patching
from ..frameworks.plain import FlatFunction, Tensor
from ..precision import DOUBLE, Precision
from .base import Manner, Opaque, Replay, ReplayResult, Trace, Unreplayable, place, rounded_among

_IDENTITIES = "stop_gradient", "reduce_precision", "sharding_constraint", "device_put", "reshard"
_LOOPS = "scan", "while", "cond"
_CALLS = "jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"


@dataclass(frozen=True)
class _JaxManner(Manner):
    narrow_constants: Sequence[float] = ()


class JaxprReplay(Replay):
    def __init__(
        self,
        call: FlatFunction,
        trace: Trace,
        tensors: list[Tensor],
        wrt: Sequence[int],
        dys: list[Tensor],
    ) -> None:
        def placed(moving: Sequence[Tensor]) -> list[Tensor]:
            given = dict(zip(wrt, moving))
            return [given.get(k, tensor) for k, tensor in enumerate(tensors)]

        def backward(moving: Sequence[Tensor], dys: list[Tensor]) -> list[Tensor]:
            found = zip(trace(placed(moving), dys, lambda _: None), moving)
            return [jnp.zeros_like(x) if dx is None else dx for dx, x in found]

        inputs = [tensors[k] for k in wrt]
        try:
            self._forward = jax.make_jaxpr(lambda moving: call(placed(moving)))(inputs)
            with patching.patched_on_this_thread(source_info_util, "current", _as_written):
                self._backward = jax.make_jaxpr(backward)(inputs, dys)
        except jax.errors.TracerArrayConversionError:
            raise Opaque("some of its arrays are computed outside JAX") from None
        except Exception:
            raise Unreplayable("it cannot be traced") from None
        self.precision, self._labels = DOUBLE, dict[str, None]()
        for jaxpr in self._forward, self._backward:
            self._survey(jaxpr)
        self.narrow_ops = list(self._labels)
        self._compiled = cache(self._compile)

    def run(
        self, inputs: Sequence[Array], dys: Sequence[Array] | None, manner: Manner
    ) -> ReplayResult:
        is_for_gradients = manner.rounds or manner.nudge  # each program takes long to compile
        outputs = [] if is_for_gradients else self._called("forward", manner, *inputs)
        return ReplayResult(
            outputs, () if dys is None else self._called("backward", manner, *inputs, *dys)
        )

    def derivative(
        self, inputs: Sequence[Array], dys: Sequence[Array], manner: Manner
    ) -> list[Array]:
        return self._called("derivative", manner, *inputs, *dys)

    def _called(self, what: str, manner: Manner, *arrays: Array) -> list[Array]:
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            try:
                wide = (np.asarray(x, np.float64) for x in arrays)
                return [np.array(y) for y in self._compiled(what, manner)(*wide)]
            except Exception as error:
                raise Unreplayable(f"its {what} cannot run in float64 on the host") from error

    def _compile(self, what: str, given: Manner) -> Callable[..., list[Tensor]]:
        manner = _JaxManner(**vars(given), narrow_constants=self.narrow_constants)
        forward, count = partial(_evaluated, manner, self._forward), len(self._forward.in_avals)

        def derivative(*arrays: Tensor) -> list[Tensor]:
            return list(jax.vjp(forward, *arrays[:count])[1](list(arrays[count:])))

        backward = partial(_evaluated, manner, self._backward)
        functions = {"forward": forward, "backward": backward, "derivative": derivative}
        compiled: Callable[..., list[Tensor]] = jax.jit(functions[what])
        return compiled

    def _survey(self, closed: Any) -> None:
        jaxpr, constants = _parts(closed)
        for equation in jaxpr.eqns:
            name, inner = equation.primitive.name, _inner(equation)
            if _is_foreign(equation) or (inner and name not in (*_CALLS, *_LOOPS)):
                kind = Opaque if _is_foreign(equation) or name == "pallas_call" else Unreplayable
                raise kind(f"{name} near {_place(equation)} cannot be seen into")
            dtypes = [getattr(x.aval, "dtype", None) for x in (*equation.invars, *equation.outvars)]
            if any(x is not None and jnp.issubdtype(x, jnp.complexfloating) for x in dtypes):
                raise Unreplayable("it uses complex numbers")
            if name == "bitcast_convert_type" and _is_float(dtypes[0]):
                raise Unreplayable(f"it works on the bits of a float near {_place(equation)}")
            found = [self.precision, *map(_precision_of, filter(_is_float, dtypes))]
            self.precision = max(found, key=lambda precision: precision.eps)
            self._labels |= dict.fromkeys(filter(None, [_label(equation)]))
            constants += (x.val for x in equation.invars if isinstance(x, core.Literal))
            for each in inner:
                self._survey(each)
        if any(isinstance(x, jax.core.Tracer) for x in constants):
            raise Unreplayable("it closes over a tracer")
        self.narrow_constants = sorted({*self.narrow_constants}.union(*map(_rounded_in, constants)))


def _evaluated(manner: _JaxManner, closed: Any, *arguments: Tensor) -> list[Tensor]:
    jaxpr, constants = _parts(closed)
    values = dict(zip(jaxpr.constvars, (_constant(manner, x) for x in constants)))
    values |= zip(jaxpr.invars, arguments)

    def read(atom: Any) -> Tensor:
        if isinstance(atom, core.Literal):
            return _constant(manner, np.asarray(atom.val, atom.aval.dtype))
        return values[atom]

    for equation in jaxpr.eqns:
        results = _applied(manner, equation, list(map(read, equation.invars)))
        if manner.rounds and _label(equation) in manner.rounds:
            limits = jnp.finfo(equation.outvars[0].aval.dtype)
            results[0] = jax.lax.reduce_precision(results[0], limits.nexp, limits.nmant)
        values |= zip(equation.outvars, results)
    return list(map(read, jaxpr.outvars))


def _applied(manner: _JaxManner, equation: Any, operands: list[Tensor]) -> list[Tensor]:
    primitive, parameters = equation.primitive, equation.params
    if primitive.name in _IDENTITIES:
        return operands
    if primitive.name in _CALLS:  # without its own rule, which is what is being checked
        return _evaluated(manner, _inner(equation)[0], *operands)
    if primitive.name.startswith("debug_"):
        return []
    if primitive.name == "bitcast_convert_type":  # a random float is made from its own type's bits
        return [_widened(primitive.bind(*operands, **parameters))]

    def parameter(value: Any) -> Any:
        if _is_jaxpr(value):
            shapes = [_wide_shape(x.aval) for x in _parts(value)[0].invars]
            traced = jax.make_jaxpr(partial(_evaluated, manner, value))(*shapes)
            return traced if isinstance(value, core.ClosedJaxpr) else traced.jaxpr
        if type(value) is tuple and value and _is_jaxpr(value[0]):
            return tuple(map(parameter, value))
        return np.dtype(np.float64) if isinstance(value, np.dtype) and _is_float(value) else value

    wide = {name: parameter(value) for name, value in parameters.items()}
    wide |= dict.fromkeys(wide.keys() & {"precision"})
    results = primitive.bind(*operands, **wide)
    return list(map(_widened, results if primitive.multiple_results else [results]))


def _constant(manner: _JaxManner, value: Any) -> Any:
    if not _is_float(value.dtype):
        return jnp.asarray(value)
    wide = np.asarray(value).astype(np.float64)
    if _rounded_in(value):
        wide = manner.nudged(wide, _precision_of(value.dtype), manner.narrow_constants)
    return jnp.asarray(wide)


def _rounded_in(value: Any) -> set[float]:
    is_float = _is_float(getattr(value, "dtype", None))
    return rounded_among(value, _precision_of(value.dtype)) if is_float else set()


def _is_foreign(equation: Any) -> bool:
    """A call of Python or of C, or a primitive that is not JAX's own."""
    name, evaluate = equation.primitive.name, equation.primitive.abstract_eval
    if name in ("pure_callback", "io_callback", "ffi_call"):
        return True
    closure = (cell.cell_contents for cell in getattr(evaluate, "__closure__", None) or ())
    files = [x.__code__.co_filename for x in (evaluate, *closure) if hasattr(x, "__code__")]
    return not all(file.startswith(jax.__path__[0]) for file in files)


def _is_jaxpr(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def _inner(equation: Any) -> list[Any]:
    """A scatter's is only a name for how it combines."""
    if equation.primitive.name.startswith("scatter"):
        return []
    spread = (x if type(x) is tuple else [x] for x in equation.params.values())
    return [x for values in spread for x in values if _is_jaxpr(x)]


def _parts(jaxpr: Any) -> tuple[Any, list[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def _is_float(dtype: Any) -> bool:
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.floating))


def _widened(value: Tensor) -> Tensor:
    return value.astype(np.float64) if _is_float(value.dtype) else value


def _wide_shape(aval: Any) -> Any:
    return jax.ShapeDtypeStruct(aval.shape, np.float64 if _is_float(aval.dtype) else aval.dtype)


def _precision_of(dtype: Any) -> Precision:
    return Precision(str(dtype), float(jnp.finfo(dtype).eps), float(jnp.finfo(dtype).tiny))


def _label(equation: Any) -> str:
    dtype = getattr(equation.outvars[0].aval, "dtype", None) if equation.outvars else None
    if not _is_float(dtype) or dtype == np.float64 or _inner(equation):
        return ""
    name = equation.primitive.name.replace("convert_element_type", "a cast")
    return f"{name} in {dtype} at {_place(equation)}"


def _as_written(current: Callable[[], Any]) -> Any:
    """JAX would give all of a backward rule's ops the line that called its forward."""
    given, running = current(), source_info_util.Traceback.get_traceback()
    frame = _caller_in(running)
    return given.replace(traceback=running) if frame and not is_ours(frame.file_name) else given


def _caller_in(traceback: Any) -> Any:
    """The innermost frame that is neither JAX's nor that of the patch which took the traceback."""
    frames = source_info_util.user_frames(traceback)
    return next((x for x in frames if x.file_name not in (__file__, patching.__file__)), None)


def _place(equation: Any) -> str:
    frame = _caller_in(equation.source_info.traceback)
    return place(frame.file_name, frame.start_line) if frame else "an unknown line"
