"""Why something that carried a gradient went unchecked. Each makes the verdict inconclusive."""

from enum import StrEnum


class Gap(StrEnum):
    COMPILED = "torch.compile hides its tensors"
    COLLECTIVE = "it communicates with other processes, which no check does"
    STATIC = "to_static hides its tensors"
    NATIVE = "its derivative is written in C++, whose calls cannot be seen"
    PRIMITIVE = "it is a primitive with a derivative rule of its own, which is not checked"
    CHILD = "it ran a backward, and ended without leaving its results"
    EARLIER = "its backward ran, but its forward was not seen"
    CAPTURED = "some calls ran only during graph capture, when nothing may be copied"
    NO_MEMORY = "there was no memory for a copy of some calls"
    OVER_BUDGET = "calls of a new kind did not fit in the memory budget; raise it with --memory"
    INTERRUPTED = "its checks were interrupted"
    UNREADABLE = "the arguments of some calls could not be read"


WITHIN_STEPS = Gap.COMPILED, Gap.COLLECTIVE, Gap.NATIVE
"""Those that a step which differentiates the function makes up for."""
