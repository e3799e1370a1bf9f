"""Finds the words of memory that describe a tensor, so that native code can tell that it has not changed.

Asking torch about each parameter would take a tenth of a short call. Where the words lie is private to torch, so
they are looked for in a probe, and then tried on each kind of change.
"""

import ctypes
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from reloom.kernels import private

_WORD, _SEARCHED_WORDS = ctypes.sizeof(ctypes.c_ssize_t), 24


class _Layout(NamedTuple):
    """Holds offsets in bytes: one in the Python object, two in its C++ tensor, and one in the storage."""

    tensor: int
    storage: int
    form: range
    data: int


def word_at(address: int) -> int:
    return ctypes.c_ssize_t.from_address(address).value


def places_of(tensor: Tensor, with_mark: bool) -> list[int] | None:
    """Gives addresses whose words stay the same only while the tensor's memory, shape, strides and dtype do.

    Each is safe to read only once those before it are found unchanged. `with_mark` adds the copy-on-write mark.
    It gives None if this torch keeps its tensors in some other way.
    """
    layout = _layout()
    return None if layout is None else _places(layout, tensor, with_mark)


def _places(layout: _Layout, tensor: Tensor, with_mark: bool) -> list[int]:
    own, storage = private.implementations_of(tensor)
    # The data's owner and its deleter follow the pointer, and the mark is a deleter.
    data = range(layout.data, layout.data + _WORD * (3 if with_mark else 1), _WORD)
    return [
        id(tensor) + layout.tensor,
        *(own + offset for offset in (layout.storage, *layout.form)),
        *(storage + offset for offset in data),
    ]


def _probe() -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(500, dtype=torch.float32, device="cpu").as_strided((11, 13), (17, 19), 23).detach()


@functools.cache
def _layout() -> _Layout | None:
    def offset_of(value: int, start: int) -> int:
        return next(at for at in range(0, _SEARCHED_WORDS * _WORD, _WORD) if word_at(start + at) == value)

    probe = _probe()
    own, storage = private.implementations_of(probe)
    if not (own and storage):
        return None
    try:
        # The number of axes comes before the sizes. The dtype and the dispatch keys come after the number of elements.
        form = range(offset_of(11, own) - _WORD, offset_of(11 * 13, own) + 3 * _WORD, _WORD)
        data = offset_of(private.address_of(probe) - 23 * probe.element_size(), storage)
        layout = _Layout(offset_of(own, id(probe)), offset_of(storage, own), form, data)
    except StopIteration:
        return None
    return layout if _shows_changes(layout) else None


def _shows_changes(layout: _Layout) -> bool:
    for change in (
        lambda x: x.as_strided((11, 12), (17, 19), 23),
        lambda x: x.as_strided((11, 13), (17, 18), 23),
        lambda x: x.as_strided((11, 13), (17, 19), 22),
        lambda x: x.view(torch.int32),
        lambda x: _probe(),
        lambda x: x.add_(1),  # This clears the mark.
    ):
        probe = _probe()
        private.watch_for_writes(probe)
        words = {place: word_at(place) for place in _places(layout, probe, with_mark=True)}
        with torch.inference_mode(False):
            probe.data = change(probe)
        if all(word_at(place) == word for place, word in words.items()):
            return False
    return True
