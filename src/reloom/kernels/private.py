"""Torch's private names. Where a release lacks one, each function here gives the answer that is safe.

oneDNN's ops are the exception: `fast_linear` tries them out itself.
"""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn


def _find(path: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return None


_tracing_state = _find("_C._get_tracing_state")
_transforms_are_active = _find("_C._are_functorch_transforms_active")
_is_legacy_batched = _find("_C._functorch.is_legacy_batchedtensor")
_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_assert_async = _find("_assert_async")
_lazy_clone, _is_copy_on_write = _find("_lazy_clone"), _find("_C._is_cow_tensor")
_storage_use_count, _use_count = _find("_C._storage_Use_Count"), _find("Tensor._use_count")
_SEES_TRANSFORMS = None not in (
    _tracing_state,
    _transforms_are_active,
    _find("autograd.forward_ad._current_level"),
)

# `data_ptr` counts as a write. Older releases have nothing else, which costs only a new copy of a weight.
address_of = _find("Tensor.const_data_ptr") or Tensor.data_ptr


def is_being_transformed() -> bool:
    """Tells whether a compiler, tracer or functional transform may be watching, and so must see ordinary ops."""
    return (
        torch.compiler.is_compiling()
        or not _SEES_TRANSFORMS
        or _tracing_state() is not None
        or _transforms_are_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def has_dispatch_mode() -> bool:
    """Tells whether something, such as a counter of FLOPs, may be taking over torch's ops."""
    return _dispatch_modes is not None and _dispatch_modes() > 0


def may_be_batched_gradient(gradient: Tensor) -> bool:
    return _is_legacy_batched is None or bool(_is_legacy_batched(gradient))


def assert_in_graph(condition: Tensor, message: str) -> bool:
    """Adds a check that a compiler can follow. False if the caller has to check for itself."""
    if _assert_async is not None:
        _assert_async(condition, message)
    return _assert_async is not None


def watch_for_writes(tensor: Tensor) -> bool:
    """Marks the memory as copy-on-write, if that can be done. The clone is dropped, so nothing is ever copied."""
    if _lazy_clone is None or _is_copy_on_write is None:
        return False
    try:
        _lazy_clone(tensor.detach())
    except RuntimeError:  # torch did not allocate this memory
        return False
    return True


def is_unwritten(tensor: Tensor) -> bool:
    """Tells whether no tensor has asked to write to this memory since `watch_for_writes`."""
    return _is_copy_on_write is not None and bool(_is_copy_on_write(tensor))


def is_sole_view(tensor: Tensor) -> bool:
    """Tells whether no other tensor, nor an array made from one, uses this tensor's memory."""
    handle = getattr(tensor.untyped_storage(), "_cdata", None)
    if None in (_storage_use_count, _use_count, handle):
        return False
    # The storage's other user is its Python object. DLPack may hold this very tensor, rather than a view of it.
    return bool(_storage_use_count(handle) == 2 and _use_count(tensor) == 1)


def implementations_of(tensor: Tensor) -> tuple[int, int]:
    """Gives the addresses of the C++ objects behind a tensor and behind its storage, or zeros."""
    return getattr(tensor, "_cdata", 0), getattr(tensor.untyped_storage(), "_cdata", 0)


def openmp_client() -> str:
    """Gives a library that is linked to the OpenMP runtime which torch uses."""
    return str(torch._C.__file__)


def unreadable_module_state() -> list[str]:
    """Gives what this torch lacks of the names that `fuse` cannot do without, which the functions below read."""
    own = ("_modules", "_buffers", "_parameters", "_forward_hooks", "_forward_pre_hooks")
    shared = (f"nn.modules.module._global_forward{when}_hooks" for when in ("", "_pre"))
    return [f"torch.nn.Module.{name}" for name in (*own, REPLICATE) if not hasattr(nn.Module(), name)] + [
        f"torch.{path}" for path in shared if _find(path) is None
    ]


# Keys of a module's `__dict__`. Going around `Module.__getattr__` saves a short input a tenth of its time.
CHILDREN, PARAMETERS, HOOKS, PRE_HOOKS = "_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks"
BUFFERS, REPLICATE = "_buffers", "_replicate_for_data_parallel"


def has_global_hooks() -> bool:
    hooks = torch.nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)
