"""What a check may be told, whether it is of a function, an operator or a net."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...kernels import errors
from .report import Mode
from .usage import Usage

UserFunction = Callable[..., Any]
Reference = UserFunction | tuple[UserFunction, UserFunction]
Choice = int | str
"""An input's position or name."""
Sweep = int | Sequence[int | Sequence[int]]
"""How many sizes to draw, or the sizes themselves."""
NameOrNames = str | Sequence[str]

ALL_MODES = "all"
"""Those that the function has."""
ROUNDING = "rounding"
WITHIN_TENSORS, WRITTEN_FIRST, DISTINCT_STORES = KERNEL_CONTRACTS = (
    "within tensors",
    "written first",
    "distinct stores",
)
CONTRACTS = (
    *("inputs unchanged", "output buffers", "overwrites", "same as plain", "repeated backward"),
    *("dy unchanged", "dy layout", "wanted subsets", "same forward", "gradients written"),
    *("input layout", "partial dy", "finite gradient", "linear tangents", ROUNDING),
    *KERNEL_CONTRACTS,
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `gradcheck`, which describes them."""

    kwargs: Mapping[str, Any] | None = None
    wrt: Choice | Sequence[Choice] | None = None
    require: float | None = None
    accept: float | None = None
    reference: Reference | None = None
    reset: Callable[[], object] | None = None
    widen: bool = True
    contracts: bool = True
    overwrites_dy: bool | None = None
    sweep: Sweep | None = None
    modes: NameOrNames = (Mode.REVERSE,)
    strict: bool = False
    waive: NameOrNames = ()
    max_calls: int | None = None
    max_seconds: float | None = None
    trace: bool = False
    usage: Usage | None = None
    """Of a call in a watched script."""

    def __post_init__(self) -> None:
        kwargs, require = self.kwargs, self.require
        errors.require(kwargs is None or isinstance(kwargs, Mapping), "kwargs must be a dict")
        errors.require(require is None or require > 0, f"require must be above 0, but is {require}")
        accept = self.accept
        errors.require(accept is None or 0 <= accept < 1, f"accept must be in [0, 1), not {accept}")
        for name, limit in ("max_calls", self.max_calls), ("max_seconds", self.max_seconds):
            errors.require(limit is None or limit > 0, f"{name} must be above 0, but is {limit}")
        errors.require(self.strict in (True, False), "strict must be True or False")
        errors.require(listed(self.modes), "modes must name at least one")
        for kind, names, known in (
            ("mode", self.modes, (*Mode, ALL_MODES)),
            ("contract", self.waive, CONTRACTS),
        ):
            for name in listed(names):
                if name not in known:
                    raise errors.InputError(errors.unknown(kind, str(name), map(str, known)))

    @property
    def asked_modes(self) -> list[Mode]:
        asked = listed(self.modes)
        return [mode for mode in Mode if mode in asked or ALL_MODES in asked]

    def insists_on(self, mode: Mode) -> bool:
        return mode in listed(self.modes)

    @property
    def waived(self) -> Sequence[str]:
        return listed(self.waive)

    @property
    def acceptance(self) -> str:
        return f"a relative error of {self.accept or 0:g} was accepted"


def listed(names: NameOrNames) -> Sequence[str]:
    return [names] if isinstance(names, str) else list(names)
