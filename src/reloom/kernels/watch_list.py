"""Checks hundreds of facts about Python objects in one native call. c/watch.c is its other half."""

import ctypes
from array import array
from typing import Any

from reloom.kernels.tensor_words import places_of, word_at
from reloom.native.library import Library

_SIZE, _WORD = 1, 2
_TYPE_OFFSET = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)  # The type ends every object's header.
_FUNCTIONS = [
    ctypes.cast(function, ctypes.c_void_p)
    for function in (ctypes.pythonapi.PyDict_GetItem, ctypes.pythonapi.PyDict_Size)
]


class WatchList:
    """It keeps alive all that it watches but tensors, so no address comes to mean another object."""

    def __init__(self, library: Library) -> None:
        self._holds, self._facts, self._alive = library.facts_hold, array("q"), list[object]()
        self.is_sound = True

    def entry(self, holder: dict[str, Any], key: str) -> None:
        """The key is to keep the very object that it has, or to stay absent."""
        self._add(id(holder), id(key), id(holder[key]) if key in holder else 0, holder, key, holder.get(key))

    def size(self, holder: dict[Any, Any]) -> None:
        self._add(id(holder), _SIZE, len(holder), holder)

    def type_of(self, thing: object) -> None:
        self._add(id(thing) + _TYPE_OFFSET, _WORD, id(type(thing)), thing, type(thing))

    def tensor(self, holder: dict[str, Any], key: str, with_mark: bool) -> None:
        """The key is to keep a tensor of the same memory and form. Each fact vouches for the address of the next."""
        tensor = holder[key]
        self._add(id(holder), id(key), id(tensor), holder, key)
        self._add(id(tensor) + _TYPE_OFFSET, _WORD, id(type(tensor)), type(tensor))
        places = places_of(tensor, with_mark)
        self.is_sound &= places is not None
        for place in places or ():
            self._add(place, _WORD, word_at(place))

    def _add(self, place: int, key: int, expected: int, *alive: object) -> None:
        self._facts.extend((place, key, expected))
        self._alive += alive

    def holds(self) -> bool:
        start, words = self._facts.buffer_info()
        return self.is_sound and bool(self._holds(start, words // 3, *_FUNCTIONS))
