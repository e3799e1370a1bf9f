"""What `paddle.save` writes: one pickle of NumPy arrays."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from reloom.containers.inert import Global, Object
from reloom.containers.numpy_pickle import Arrays, array_record, is_array, is_scalar
from reloom.containers.pickling import pickle_parts
from reloom.containers.torch_file import flatten
from reloom.containers.unpickle import unpickle
from reloom.errors import ReloomError
from reloom.storage.location import Location
from reloom.tensor.dtypes import BFLOAT16, BY_NAME, FLOAT8S, DType
from reloom.tensor.lazy import Tensor, concat
from reloom.tensor.output import Part
from reloom.tensor.stored import checked_shape

UINT16 = BY_NAME["uint16"]  # Paddle has no such dtype, and stores bfloat16 under its name

_NAME_TABLE = "StructuredToParameterName@@"
_SPLIT_TABLE = "UnpackBigParamInfor@@"


def read_pdparams(file: Location, pass_over: Callable[[str], None] = lambda name: None) -> dict[str, Tensor]:
    """Gives the tensors by dotted name. `pass_over` is told of each number or text that is stored beside them."""
    if file.head(1) != b"\x80":
        raise ReloomError(
            f"{file} is not a file that paddle.save wrote, or is cut short: it has no pickle.", code="damaged"
        )
    content, arrays = unpickle(file.open(), file), Arrays(file, {UINT16: BFLOAT16})
    if not isinstance(content, dict):
        raise ReloomError(f"{file} does not hold a state dict.")
    content.pop(_NAME_TABLE, None)
    splits = content.pop(_SPLIT_TABLE, {})

    def resolve(value: Any, name: str) -> Any:
        value = _unwrapped(value)
        if is_array(value):
            return arrays.tensor(value, name)
        if isinstance(value, int | float | str) or is_scalar(value):
            pass_over(name)
            return None
        return value

    tensors = flatten(content, file, resolve=resolve)
    if not isinstance(splits, dict):
        raise ReloomError(f"{file} is damaged: its table of split tensors is malformed.", code="damaged")
    joined = {name: _joined(file, name, split, tensors) for name, split in splits.items()}
    return tensors | {str(name): tensor for name, tensor in joined.items()}


def _unwrapped(value: Any) -> Any:
    """Gives the array in the call that stands for a tensor outside a plain state dict."""
    match value:
        case Object(maker=Global("builtins" | "__builtin__", "tuple"), args=((str(), array),)):
            return array
        case Object(maker=Global("builtins" | "__builtin__", "eval"), args=("data", {"data": array})):
            return array
    return value


def _joined(file: Location, name: object, split: Any, tensors: dict[str, Tensor]) -> Tensor:
    """Gives a tensor too large for protocols 2 and 3, from its flat pieces, which are taken from `tensors`."""
    match split:
        case {"OriginShape": shape, "slices": [_, *_] as names} if name not in tensors:
            shape = checked_shape(shape, f"{file}: {name}")
        case _:
            raise ReloomError(
                f"{file} is damaged: its record of the split tensor {name} is malformed.", code="damaged"
            )
    pieces = []
    for piece in names:
        if not isinstance(piece, str) or piece not in tensors:
            raise ReloomError(
                f"{file} is damaged: a piece of the split tensor {name} is missing.", code="damaged"
            )
        pieces.append(tensors.pop(piece))
    is_flat = all((len(piece.shape), piece.dtype) == (1, pieces[0].dtype) for piece in pieces)
    if not is_flat or sum(piece.size for piece in pieces) != prod(shape):
        raise ReloomError(
            f"{file} is damaged: the pieces of {name} do not make up the shape {list(shape)}.", code="damaged"
        )
    return concat(pieces).reshape(shape)


def pdparams_parts(tensors: Mapping[str, Tensor]) -> list[Part]:
    """Gives a file for `paddle.load`, in protocol 4."""
    return pickle_parts({name: array_record(t, _label(name, t.dtype)) for name, t in tensors.items()})


def _label(name: str, dtype: DType) -> DType:
    if dtype in FLOAT8S or (dtype.kind == "u" and dtype.itemsize > 1):
        raise ReloomError(f"{name} is {dtype.name}, which a Paddle file cannot hold.")
    return UINT16 if dtype == BFLOAT16 else dtype
