"""Takes the roles out of one of MaxText's arrays, and puts them into the chunks of one."""

from collections.abc import Iterable, Iterator, Mapping

from reloom.containers.zarr import ZarrArray, array_files
from reloom.errors import Misfit, ReloomError
from reloom.layouts.maxtext.names import Parameter
from reloom.model.remarks import Remarks
from reloom.model.roles import VOCABULARY_ROLES
from reloom.model.structure import Structure
from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor
from reloom.tensor.output import OutputFile

_CHUNK_BYTES = 256 << 20  # A host loads the whole of each chunk that it needs a part of.


def scan_axis(arrays: Iterable[tuple[Parameter, ZarrArray]], structure: Structure, stated: int) -> int:
    """One array may have as many layers as rows, so all must tell the axis together, or else `stated` does."""
    scanned = [(parameter, array.shape) for parameter, array in arrays if parameter.is_scanned]
    fitting = [
        axis for axis in (0, 1) if all(shape == each.shape(structure, axis) for each, shape in scanned)
    ]
    return fitting[0] if len(fitting) == 1 else min(1, max(0, stated))


def roles_in(
    parameter: Parameter, array: ZarrArray, structure: Structure, axis: int, remarks: Remarks
) -> dict[str, Tensor]:
    wanted, first = parameter.shape(structure, axis), parameter.bindings[0]
    if array.dtype not in FLOATS:
        raise ReloomError(
            f"{array.store} is in {array.dtype.name}. reloom reads no quantised save of MaxText."
        )
    if first.roles[0] in VOCABULARY_ROLES and len(array.shape) == 2:
        table, (rows, width) = array.tensor(), first.slots[0].shape
        table = table.transpose() if first.rule.transposed else table
        if table.shape[0] > rows and table.shape[1] == width:
            remarks.dropped[f"{parameter.name}[{rows}:{table.shape[0]}]"] = "vocabulary padding"
            return {first.roles[0]: table.narrow(0, 0, rows)}
    if array.shape != wanted:
        raise Misfit(
            f"{array.store} has the shape {list(array.shape)}, but the settings imply {list(wanted)}.\n"
            "If a setting is wrong, correct it with --set KEY=VALUE or --config."
        )
    heads = parameter.heads_axis()
    if not parameter.is_scanned:
        return first.unpack(array.tensor(joined=heads))
    layers = array.tensor(axis, None if heads is None else heads + 1).unstack()
    pairs = zip(parameter.bindings, layers, strict=True)
    return {role: tensor for binding, layer in pairs for role, tensor in binding.unpack(layer).items()}


def files_of(
    parameter: Parameter, values: Mapping[str, Tensor], structure: Structure, folder: str
) -> Iterator[OutputFile]:
    """Each layer has chunks of its own, so a chunk's bytes are those of the packed tensor, whatever its axes."""
    layers = [binding.pack(values) for binding in parameter.bindings]
    if len(dtypes := {layer.dtype.name for layer in layers}) > 1:
        raise ReloomError(
            f"{parameter.name} holds one dtype, but its layers have {' and '.join(sorted(dtypes))}. "
            "Choose one with --dtype."
        )
    rows, *rest = parameter.layer_shape(structure)
    step = -(-rows // -(-layers[0].nbytes // _CHUNK_BYTES))
    height = step * layers[0].shape[0] // rows  # The packed tensor has heads and their size as one axis.
    axis = 1 if parameter.is_trained else 0  # What is no parameter is scanned along its first axis.

    def with_layer(values: Shape, layer: int) -> Shape:
        return (*values[:axis], layer, *values[axis:]) if parameter.is_scanned else values

    chunks = [
        (
            with_layer((top // height, *[0] * len(rest)), number),
            layer.narrow(0, top, min(top + height, layer.shape[0])).pad_rows(height),
        )
        for number, layer in enumerate(layers)
        for top in range(0, layer.shape[0], height)
    ]
    return array_files(folder, parameter.shape(structure, axis), with_layer((step, *rest), 1), chunks)
