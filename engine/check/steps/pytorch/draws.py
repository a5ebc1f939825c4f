"""Giving uncompiled code the random numbers that its compiled self drew."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .....kernels.arrays import Array
from ...frameworks.plain import Tensor
from ...replay.torch_record import aten, is_random, named

_MULTIPLIERS, _INCREMENTS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


class Draws:
    """Each is a tensor that an op returned, or a seed from which Inductor's kernel made one."""

    def __init__(self) -> None:
        self._queue = deque[Tensor | int]()
        self.count = 0

    def note(self, op: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        result = run()
        if isinstance(op, torch._ops.OpOverload) and is_random(op, args, kwargs):
            drawn = result[-1] if isinstance(result, tuple) else result
            self.count += 1
            are_seeds = op is aten.randint.low_out and args[0] == torch.iinfo(torch.int64).min
            self._queue += drawn.tolist() if are_seeds else [drawn.detach().clone()]
        return result

    def repeat(self, op: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """Where it cannot, the outputs will differ."""
        result = run()
        if not (
            isinstance(op, torch._ops.OpOverload) and is_random(op, args, kwargs) and self._queue
        ):
            return result
        own, given = result[-1] if isinstance(result, tuple) else result, named(op, args, kwargs)
        drawn = self._queue.popleft()
        drawn = (
            _from_seed(drawn, own, is_normal="randn" in op.name())
            if isinstance(drawn, int)
            else drawn
        )
        if drawn.shape != own.shape:
            return result
        is_uniform = drawn.is_floating_point() and not ((drawn == 0) | (drawn == 1)).all()
        if op.overloadpacket is aten.native_dropout:
            own.copy_(drawn > given["p"] if is_uniform else drawn)
            result[0].copy_(args[0] * own / (1 - given["p"]))
        elif op.overloadpacket is aten.bernoulli_ and is_uniform:  # as a dropout's mask
            own.copy_(drawn > 1 - given.get("p", 0.5))
        else:
            own.copy_(drawn)
        return result


def _from_seed(seed: int, like: Tensor, is_normal: bool) -> Tensor:
    """An element's counter is its position. The CPU's kernels take half of the seed."""
    key = seed & _WORD, 0 if like.is_cpu else seed >> 32 & _WORD
    words = _philox(key, np.arange(like.numel(), dtype=np.uint64))[:2]
    bits = (x.astype(np.uint32).view(np.int32) for x in words)
    first, second = (
        (x & 0x7FFFFFFF if like.is_cpu else np.where(x < 0, ~x, x)).astype(np.float32)
        * np.float32(4.6566127342e-10)
        for x in bits
    )
    if is_normal:
        radius, angle = (1 - first, 1 - second) if like.is_cpu else (first.clip(1e-7), second)
        first = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)
    return torch.from_numpy(first).view(like.shape).to(like.device)


def _philox(key: tuple[int, int], counters: Array) -> list[Array]:
    """Philox 4x32 with ten rounds (Salmon, Moraes, Dror and Shaw, 2011)."""
    words = [counters, *[np.zeros_like(counters)] * 3]
    for round_ in range(10):
        low, high = (np.uint64((k + round_ * step) & _WORD) for k, step in zip(key, _INCREMENTS))
        a, b = words[0] * np.uint64(_MULTIPLIERS[0]), words[2] * np.uint64(_MULTIPLIERS[1])
        words = [b >> 32 ^ words[1] ^ low, b & _WORD, a >> 32 ^ words[3] ^ high, a & _WORD]
    return words
