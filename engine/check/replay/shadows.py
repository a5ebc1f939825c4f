"""For each storage, a copy on the host of what a record says that it holds.

A tensor that differs from its shadow was written behind the record's back.
"""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..frameworks.plain import Tensor
from .base import Unreplayable
from .tape import Buffer, View

StorageKey = tuple[int, Any]
"""A storage's address, and the type that it is read as."""


class Shadows:
    def __init__(self) -> None:
        self.elements = 0
        """Of all the buffers that there have been."""
        self.known: dict[Buffer, Tensor] = {}
        self._buffers: dict[StorageKey, tuple[Buffer, StorageWeakRef]] = {}
        """A weak reference keeps the address from being used again."""
        self._keys: dict[Buffer, StorageKey] = {}
        self._shared: set[Buffer] = set()
        """Those whose shadows others hold, and must be copied before they are changed."""

    def find(self, tensor: Tensor) -> Buffer | None:
        found = self._buffers.get(key_of(tensor))
        return found[0] if found else None

    def view(self, tensor: Tensor, is_new: bool = True) -> View:
        """If its storage is not new, the record starts from the values that it has now."""
        flat = flat_of(tensor)
        if not (buffer := self.find(tensor)):
            buffer = Buffer(flat.dtype, 0)
            self._keys[buffer] = key_of(tensor)
            self._buffers[key_of(tensor)] = buffer, StorageWeakRef(tensor.untyped_storage())
        if buffer not in self.known or flat.numel() > buffer.size:  # `out=` resizes
            is_first = buffer not in self.known
            self.elements += flat.numel() - buffer.size
            buffer.size, self.known[buffer] = flat.numel(), flat.to("cpu", copy=True)
            if is_first and not is_new:
                buffer.initial = self.values(View.whole(buffer))
        return view_of(tensor, buffer)

    def holds(self, tensor: Tensor, view: View) -> bool:
        known, flat = self.known[view.buffer], flat_of(tensor)
        pair = (known, flat) if view.is_whole else (view.of(known), view.of(flat))
        return bool(torch.equal(_bits(pair[0]), _bits(pair[1].cpu())))

    def wrote(self, tensor: Tensor) -> View:
        is_known, view = self.find(tensor), self.view(tensor)
        if is_known:
            self.update(view, flat_of(tensor))
        return view

    def update(self, view: View, flat: Tensor) -> None:
        buffer = view.buffer
        if view.is_whole:  # whoever holds the old values keeps them
            self.known[buffer] = flat.to("cpu", copy=True)
            return
        if buffer in self._shared:
            self._shared.remove(buffer)
            self.known[buffer] = self.known[buffer].clone()
        view.of(self.known[buffer])[view.distinct].copy_(view.of(flat)[view.distinct])

    def values(self, view: View) -> Tensor:
        """They stay as they are."""
        self._shared.add(view.buffer)
        return view.of(self.known[view.buffer])

    def forget(self, buffer: Buffer) -> None:
        """Its storage gets a new buffer when it is next seen."""
        del self._buffers[self._keys.pop(buffer)], self.known[buffer]

    def freed(self) -> list[Buffer]:
        return [buffer for buffer, storage in list(self._buffers.values()) if storage.expired()]


def is_dense(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_odd = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor._is_zerotensor()
    return tensor.layout == torch.strided and not (is_wrapper or is_odd)


def key_of(tensor: Tensor) -> StorageKey:
    if not is_dense(tensor):
        raise Unreplayable("it uses a tensor that is not dense and real")
    return torch._C._storage_address(tensor), tensor.dtype.to_real()


def view_of(tensor: Tensor, buffer: Buffer) -> View:
    shape, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    if not tensor.is_complex():
        return View(buffer, offset, shape, strides, False, tensor.is_neg())
    pairs = (*(2 * stride for stride in strides), 1)
    return View(buffer, 2 * offset, (*shape, 2), pairs, True, tensor.is_conj())


def flat_of(tensor: Tensor) -> Tensor:
    """All of its storage, as real numbers."""
    flat = torch.empty(0, dtype=key_of(tensor)[1], device=tensor.device)
    flat.set_(tensor.untyped_storage())
    if tensor.numel() and not flat.numel():
        raise Unreplayable("it frees a tensor's storage")
    return flat


def _bits(tensor: Tensor) -> Tensor:
    """So that a NaN equals itself."""
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
