"""A stand-in for a GPU: PyTorch's Python back end, with host memory and real device threads.

As a GPU does, it runs out of memory, and refuses all work once a kernel's assertion has failed.
"""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("card")
torch.card.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
torch.card.get_rng_state = lambda device=None: torch.get_rng_state()
torch.card.set_rng_state = lambda state, device=None: torch.set_rng_state(state)

aten, CARD, HOST = torch.ops.aten, torch.device("card:0"), torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
largest_allocation, is_dead = math.inf, False


def _over(storage, like):
    if storage.device == HOST:
        tensor = torch.empty(0, dtype=like.dtype)
    else:
        tensor = torch._C._acc.create_empty_tensor((0,), like.dtype)
    place = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *place)
    return tensor


def _on_card(memory):
    if memory.nbytes() > largest_allocation:
        raise torch.OutOfMemoryError(f"the card has no room for {memory.nbytes()} bytes")
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), CARD, memory.nbytes()
    )
    storage.memory = memory
    return storage


def _run(op, *args, **kwargs):
    global is_dead
    storages, originals = {}, {}

    def to_host(value):
        if isinstance(value, torch.Tensor) and value.device == CARD:
            storage = value.untyped_storage()
            storages[storage.memory._cdata] = storage
            twin = _over(storage.memory, value)
            originals[id(twin)] = value, twin
            return twin
        return HOST if isinstance(value, torch.device) else value

    def to_card(value):
        if id(value) in originals:
            return originals[id(value)][0]
        if not isinstance(value, torch.Tensor) or any(value is x for x in tree_leaves(args)):
            return value
        memory = value.untyped_storage()
        return _over(
            storages[memory._cdata] if memory._cdata in storages else _on_card(memory), value
        )

    given, keywords = tree_map(to_host, (args, kwargs))
    is_dead |= op is aten.binary_cross_entropy.default and bool(
        ((given[0] - 0.5).abs() > 0.5).any()
    )
    if is_dead:
        raise RuntimeError("device-side assert triggered")
    if op is aten._copy_from.default:
        given[1].copy_(given[0])
        return args[1]
    return tree_map(to_card, op(*given, **keywords))


_libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_libraries[0].fallback(_run, "PrivateUse1")
# These would be put together from `out=` kernels, which resize what they are given.
for _name in torch._C._dispatch_get_all_op_names():
    _has = torch._C._dispatch_has_kernel_for_dispatch_key
    if _name.startswith("aten::") and _has(_name, "CompositeExplicitAutogradNonFunctional"):
        _packet, _, _overload = _name.removeprefix("aten::").partition(".")
        _op = getattr(getattr(aten, _packet), _overload or "default")
        _libraries[1].impl(_op, lambda *a, _op=_op, **k: _run(_op, *a, **k), "PrivateUse1")
